"""The rule for every option: it is honoured, or said to be unneeded, or refused by name."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, Self, TypeVar

from onefit.config.hints import advice
from onefit.config.values import NotFinite, convert, describe, plain
from onefit.console import log
from onefit.errors import OnefitError

Struct = TypeVar("Struct")

_REMEDIES = {
    "label_smoothing_factor": "Only SFT takes it. DPO's option is label_smoothing.",
    **dict.fromkeys(
        ("cpu_offload_gb", "offload_group_size", "offload_num_in_group", "offload_params", "offload_prefetch_step"),
        "Leave it out: a mixture's experts go to host memory by themselves if they do not fit, and memory_budget caps "
        'what the device holds. Dense layers stay on the device: shrink them with quantization="fp8" or '
        '"bitsandbytes", or split them with tensor_parallel_size.',
    ),
    "rollout_func": "Only GRPOTrainer takes it.",
    "compute_metrics": "Only SFTTrainer and RewardTrainer take it. Add metrics in a callback's on_evaluate.",
    "data_collator": "Choose the labels with completion_only_loss, assistant_only_loss or a `labels` column.",
}
# Infinity is a ban, or no limit.
_MAY_BE_INFINITE = frozenset({"logit_bias", "max_grad_norm", "reward_clip_range", "wait_for_memory"})


def unsupported(name: str, value: object, remedy: str | None = None) -> OnefitError:
    return OnefitError(f"{name}={value!r} is not supported. {remedy or _REMEDIES.get(name, 'Leave it out.')}")


def unknown(owner: str, name: str, known: Collection[str]) -> OnefitError:
    """It may have changed the result elsewhere, so the error does not say that it can be left out."""
    remedy = advice(name, known) or "The manual's option-table.md lists those that exist."
    return OnefitError(f"{owner} has no option {name}. {remedy}")


def refuse(**options: object) -> None:
    """Raises for the first option that is not None."""
    for name, value in options.items():
        if value is not None:
            raise unsupported(name, value)


def report_unneeded(names: Iterable[str]) -> None:
    if listed := ", ".join(names):
        log.info("Not needed here, and without effect: %s.", listed)


@dataclasses.dataclass(init=False)
class Options:
    """A dataclass whose fields are the options that it honours. Each value is checked as it is set.

    A subclass lists the other options that scripts carry, and inherits the lists of its bases. It may honour
    what they refuse or do not need.
    """

    RENAMED: ClassVar[Mapping[str, str]] = {}  # An older spelling, and today's.
    UNNEEDED: ClassVar[frozenset[str]] = frozenset()  # Any value is taken, and a log line says that it has no effect.
    REFUSED: ClassVar[Mapping[str, object]] = {}  # Taken only at this value, which is the default elsewhere.

    def __init_subclass__(cls) -> None:
        base = cls.__mro__[1]
        assert issubclass(base, Options)
        cls.RENAMED = {**base.RENAMED, **cls.RENAMED}
        honoured = inspect.get_annotations(cls)
        cls.UNNEEDED = (base.UNNEEDED | cls.UNNEEDED).difference(honoured)
        cls.REFUSED = {name: off for name, off in {**base.REFUSED, **cls.REFUSED}.items() if name not in honoured}
        for name, default in {**dict.fromkeys(cls.UNNEEDED), **cls.REFUSED}.items():
            setattr(cls, name, default)

    def __init__(self, /, **options: Any) -> None:
        for name, value in options.items():
            current = self.RENAMED.get(name, name)
            if current != name and current in options and plain(options[current]) != plain(value):
                raise OnefitError(f"{name} is an older spelling of {current}. Give only one of them.")
            setattr(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        name, value = self.RENAMED.get(name, name), plain(value)
        if "_frozen" in vars(self):
            raise OnefitError(f"{name} cannot change once the run is planned. Set it before you make the trainer.")
        if name in self.REFUSED:
            if not _is_off(value, self.REFUSED[name]):
                raise unsupported(name, value, advice(name, {name, *self.types()}))
        elif name in self.types():
            try:
                value = convert(value, self.types()[name], finite=name not in _MAY_BE_INFINITE)
            except NotFinite:
                raise unsupported(name, value, "Give a finite number.") from None
            except ValueError:
                raise unsupported(name, value, f"Give {describe(self.types()[name])}.") from None
        elif name not in self.UNNEEDED:
            raise unknown(type(self).__name__, name, self.usable())
        super().__setattr__(name, value)

    @classmethod
    @functools.cache
    def types(cls) -> dict[str, Any]:
        """The honoured options."""
        hints = typing.get_type_hints(cls)
        return {field.name: hints[field.name] for field in dataclasses.fields(cls)}

    @classmethod
    def names(cls) -> list[str]:
        """Every option that has an answer."""
        return [*cls.types(), *cls.RENAMED, *sorted(cls.UNNEEDED), *cls.REFUSED]

    @classmethod
    def usable(cls) -> set[str]:
        """Every option that is not refused."""
        return {*cls.types(), *cls.RENAMED, *cls.UNNEEDED} - cls.REFUSED.keys()

    @classmethod
    def adopt(cls, config: object, **overrides: Any) -> Self:
        """A copy of one of ours, or of the dataclass that TRL, transformers or PEFT has in its place."""
        if config is None:
            given = {}
        elif isinstance(config, cls):
            given = config.given()
        elif dataclasses.is_dataclass(config) and not isinstance(config, type):
            given = cls._read(config)
        else:
            raise OnefitError(f"Expected a {cls.__name__}, not {config!r}.")
        adopted = type(config)() if isinstance(config, cls) else cls()
        for name, value in (given | overrides).items():
            setattr(adopted, name, value)
        return adopted

    @classmethod
    def _read(cls, config: Any) -> dict[str, Any]:
        """Another class's default may not be ours, so all that we honour or refuse is read, changed or not."""
        decisive = {*cls.types(), *cls.REFUSED} | {old for old in cls.RENAMED if getattr(config, old, None) is not None}
        fields = {field.name: field for field in dataclasses.fields(config)}
        added = {name: value for name, value in vars(config).items() if name not in fields and name in cls.names()}
        values = {name: getattr(config, name) for name in fields}
        return {name: each for name, each in values.items() if name in decisive or _changed(fields[name], each)} | added

    def given(self) -> dict[str, Any]:
        """The options that were set."""
        return {name: value for name, value in vars(self).items() if name != "_frozen"}

    def unneeded(self) -> list[str]:
        return [name for name, value in self.given().items() if name in self.UNNEEDED and value is not None]

    def freeze(self) -> None:
        vars(self)["_frozen"] = True

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def fill(self, struct: Struct, **overrides: object) -> Struct:
        """Sets the fields of one of the engine's structs from the options of the same names."""
        shared = {name: getattr(self, name) for name in self.types() if hasattr(struct, name)}
        for name, value in (shared | overrides).items():
            try:
                setattr(struct, name, value)
            except TypeError:
                raise OnefitError(f"{name}={value!r} is out of range.") from None
        return struct


def _changed(field: dataclasses.Field[Any], value: object) -> bool:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return bool(plain(value) != plain(default))


def _is_off(value: object, default: object) -> bool:
    return value in (default, [default], None, [], {}) or (value is False and default is None)
