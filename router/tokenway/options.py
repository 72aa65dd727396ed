"""Declares a setting once, as a dataclass field, and derives its command-line flag."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class ConfigError(Exception):
    """The router cannot start as it was asked to. The message names the flag."""


def option(default: T, group: str, help: str, *, flag: str | None = None, **parsing: Any) -> T:
    """A field with a flag. `parsing` goes to argparse, over what the default's type implies."""
    metadata = {"group": group, "help": help, "flag": flag, "parsing": parsing}
    if isinstance(default, list):
        return cast(T, dataclasses.field(default_factory=default.copy, metadata=metadata))
    return dataclasses.field(default=default, metadata=metadata)


def add_flags(parser: argparse.ArgumentParser, settings: type[Any]) -> None:
    groups: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        title, default = field.metadata["group"], _default(field)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        shown = "" if default in (None, []) or default is False else f" (default: {default})"
        groups[title].add_argument(
            "--" + (field.metadata["flag"] or field.name).replace("_", "-"),
            dest=field.name,
            default=default,
            help=field.metadata["help"] + shown,
            **(_implied_parsing(default) | field.metadata["parsing"]),
        )


def read_flags(args: argparse.Namespace, settings: type[T]) -> T:
    fields = dataclasses.fields(cast(Any, settings))
    return settings(**{field.name: getattr(args, field.name) for field in fields})


def bounded(kind: Callable[[str], float], low: float, high: float = 2**63) -> Callable[[str], Any]:
    """An argparse type for a number in a range."""

    def number(text: str) -> float:
        value = kind(text)
        if not low <= value <= high:
            bounds = f"at least {low}" if high == 2**63 else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return number


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default


def _implied_parsing(default: object) -> dict[str, Any]:
    match default:
        case bool():
            return {"action": "store_true"}
        case int() | float():
            return {"type": bounded(type(default), 0), "metavar": "N"}
        case list():
            return {"action": "extend", "nargs": "*"}
    return {}
