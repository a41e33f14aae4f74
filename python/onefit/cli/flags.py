"""Command-line flags and YAML files, made from the same classes that check the options in Python."""

import argparse
import typing
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from onefit.errors import OnefitError, blame
from onefit.options import Options
from onefit.values import alternatives

Values = dict[str, Any]


def _kinds(annotation: Any) -> set[Any]:
    """The plain types that an annotation allows."""
    origins = (typing.get_origin(kind) or kind for kind in alternatives(annotation))
    return {str if origin is typing.Literal else origin for origin in origins}


def _scalar(text: str) -> Any:
    try:
        return None if text == "None" else yaml.safe_load(text)
    except yaml.YAMLError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, a truth value or JSON") from None


def add_flags(parser: argparse.ArgumentParser, classes: Iterable[type[Options]]) -> None:
    """One flag an option, with dashes or underscores. The help lists those that are honoured."""
    parser.add_argument("--config", metavar="FILE", help="a YAML file of options; flags win over it")
    seen = set()
    for cls in classes:
        for name in cls.names():
            if name in seen:
                continue
            seen.add(name)
            kinds = _kinds(cls.types().get(cls.RENAMED.get(name, name), bool))
            shown = name in cls.types() and name not in cls.REFUSED
            form: dict[str, Any] = {"type": _scalar}
            if list in kinds:
                form = {"nargs": "+"}
            elif bool in kinds:
                form |= {"nargs": "?", "const": True}
            elif kinds & {str, Any}:
                form = {}
            if name in cls.UNNEEDED or name in cls.REFUSED:
                form = {"type": _scalar, "nargs": "?", "const": True}
            parser.add_argument(
                *dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")),
                default=argparse.SUPPRESS,
                metavar="X",
                help=f"default: {getattr(cls, name)}" if shown else argparse.SUPPRESS,
                **form,
            )


def read_config(path: str) -> Values:
    with blame(f"Cannot read {path}", OSError, UnicodeError, yaml.YAMLError):
        content = yaml.safe_load(Path(path).read_text(encoding="utf-8-sig")) or {}
        if not isinstance(content, dict):
            raise OnefitError("it must hold lines of the form `option: value`.")
    return {str(name).replace("-", "_"): value for name, value in content.items()}


def build(values: Values, classes: Sequence[type[Options]]) -> list[Any]:
    """One object a class, each from the values that it knows. The last class answers for those that none knows."""
    # YAML reads a bare `no` as False.
    values = {name: "no" if value is False and name.endswith("_strategy") else value for name, value in values.items()}
    rest = dict(values)
    groups = [{name: rest.pop(name) for name in cls.names() if name in rest} for cls in classes]
    if rest:
        groups[-1] |= rest
    return [cls(**group) for cls, group in zip(classes, groups, strict=True)]
