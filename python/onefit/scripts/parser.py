"""transformers' and TRL's argument parsers, for onefit's configs beside a script's own dataclasses."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Collection, Iterable
from typing import Any

from transformers import hf_argparser

from onefit.config.flags import Values, add_flags, build, read_config
from onefit.config.hints import advice
from onefit.config.options import Options, unknown
from onefit.console import log
from onefit.errors import OnefitError

# TRL's command reads one file for both the script and `accelerate launch`, so its scripts let other keys pass.
_LAUNCHER_KEYS = frozenset(
    {"accelerate_config", "config_file", "gpu_ids", "machine_rank", "main_process_ip", "main_process_port", "multi_gpu"}
    | {"num_cpu_threads_per_process", "num_machines", "num_processes", "rdzv_backend", "rdzv_conf", "same_network"}
)


class HfArgumentParser(hf_argparser.HfArgumentParser):
    """transformers parses the plain dataclasses. A config of ours gets the flags that the `onefit` command has.

    A name that both have, such as `dtype`, goes to the plain dataclass.
    """

    def __init__(self, dataclass_types: type | Iterable[type] | None = None, **kwargs: Any) -> None:
        self._classes = [dataclass_types] if isinstance(dataclass_types, type) else list(dataclass_types or ())
        self._configs = [cls for cls in self._classes if issubclass(cls, Options)]
        plain: list[Any] = [cls for cls in self._classes if cls not in self._configs]
        super().__init__(plain, **kwargs)
        self._plain_names = {field.name for cls in plain for field in dataclasses.fields(cls) if field.init}
        self._config_names = {name for cls in self._configs for name in cls.names()} - self._plain_names
        self._config_defaults: Values = {}
        add_flags(self, self._configs, taken=self._plain_names)

    def parse_args_into_dataclasses(
        self, args: Any = None, return_remaining_strings: bool = False, *more: Any, **options: Any
    ) -> tuple[Any, ...]:
        """One object a class, then a namespace if the script has added flags, then the other strings if asked for."""
        *parsed, remaining = super().parse_args_into_dataclasses(args, True, *more, **options)
        if remaining and not return_remaining_strings:
            flags = [each[2:].partition("=")[0].replace("-", "_") for each in remaining if each.startswith("--")]
            raise self._unknown(flags[0] if flags else repr(remaining[0]))
        added = dict(vars(parsed.pop())) if len(parsed) > len(list(self.dataclass_types)) else {}
        flagged = {name: added.pop(name) for name in list(added) if name in self._config_names}
        objects = self._in_order(parsed, build(self._config_defaults, flagged, self._configs))
        if added:
            objects.append(argparse.Namespace(**added))
        return (*objects, remaining) if return_remaining_strings else tuple(objects)

    def parse_dict(self, args: dict[str, Any], allow_extra_keys: bool = False) -> tuple[Any, ...]:
        """`parse_json_file` and `parse_yaml_file` end here too."""
        extra = [name for name in args if name not in self._plain_names | self._config_names]
        self._check_extra(extra, allowed=extra if allow_extra_keys else ())
        configs = build({name: value for name, value in args.items() if name in self._config_names}, {}, self._configs)
        return tuple(self._in_order(super().parse_dict(args, allow_extra_keys=True), configs))

    def _in_order(self, plain: Iterable[object], configs: Iterable[object]) -> list[object]:
        plain, configs = iter(plain), iter(configs)
        return [next(configs if cls in self._configs else plain) for cls in self._classes]

    def _usable(self) -> set[str]:
        return self._plain_names.union(*(cls.usable() for cls in self._configs))

    def _unknown(self, name: str) -> OnefitError:
        return unknown("This script", name, self._usable())

    def _check_extra(self, names: list[str], allowed: Collection[str]) -> None:
        """A file may hold other programs' settings, but a misspelt option or one with an equivalent is meant for us."""
        for name in names:
            if name not in allowed or advice(name, self._usable()):
                raise self._unknown(name)
        if names:
            log.warning("No options of this script, and without effect: %s.", ", ".join(names))


class TrlParser(HfArgumentParser):
    """Also reads `--config FILE`: YAML with defaults for the flags, and environment variables under `env`."""

    def parse_args_and_config(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
        separate_remaining_strings: bool = False,
    ) -> tuple[Any, ...]:
        finder = argparse.ArgumentParser(self.prog, add_help=False, allow_abbrev=False)
        finder.add_argument("--config")
        found, flags = finder.parse_known_args(sys.argv[1:] if args is None else list(args))
        values = {} if found.config is None else read_config(found.config)
        environment = values.pop("env", {})
        if not isinstance(environment, dict):
            raise OnefitError(f"env in {found.config} must hold lines of the form `NAME: value`.")
        os.environ.update({str(name): str(value) for name, value in environment.items()})
        extra = self.set_defaults_with_config(**values)
        if not return_remaining_strings:
            self._check_extra(
                [flag[2:] for flag in extra[::2]], allowed=() if fail_with_unknown_args else _LAUNCHER_KEYS
            )
            return self.parse_args_into_dataclasses(flags)
        *objects, remaining = self.parse_args_into_dataclasses(flags, return_remaining_strings=True)
        return (*objects, extra, remaining) if separate_remaining_strings else (*objects, extra + remaining)

    def set_defaults_with_config(self, **values: Any) -> list[str]:
        """Returns the values that no flag takes, as flags with their texts."""
        self._config_defaults |= {name: values.pop(name) for name in list(values) if name in self._config_names}
        values = {name.lower(): value for name, value in values.items()}
        actions = [action for action in self._actions if action.dest.lower() in values]
        for action in actions:
            action.default, action.required = values[action.dest.lower()], False
        used = {action.dest.lower() for action in actions}
        return [text for name, value in values.items() if name not in used for text in (f"--{name}", str(value))]
