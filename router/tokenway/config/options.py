"""Declares a setting once, as a dataclass field, and derives its command-line flag."""

import argparse
import dataclasses
import json
from collections.abc import Callable, Container, Iterable
from difflib import get_close_matches
from typing import Any, TypeVar, cast

T = TypeVar("T")


class ConfigError(Exception):
    """The router cannot start as it was asked to. The message names the flag."""


def option(
    default: T,
    group: str,
    help: str,
    *,
    flag: str | None = None,
    secret: bool = False,
    **parsing: Any,
) -> T:
    """A field with a flag. `parsing` goes to argparse, over what the default's type implies."""
    metadata = {"group": group, "help": help, "flag": flag, "secret": secret, "parsing": parsing}
    shown = not secret  # Trainers log their router's settings.
    if isinstance(default, list | dict):
        return cast(
            T, dataclasses.field(default_factory=default.copy, metadata=metadata, repr=shown)
        )
    return dataclasses.field(default=default, metadata=metadata, repr=shown)


def add_flags(
    parser: argparse.ArgumentParser,
    settings: type[Any],
    *,
    prefix: str = "",
    only: Container[str] | None = None,
    without: Container[str] = (),
) -> None:
    groups: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        if field.name in without or (only is not None and field.name not in only):
            continue
        title, default = field.metadata["group"], _default(field)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        shown = "" if default in (None, [], {}) or default is False else f" (default: {default})"
        # The field's own name works too, for programs that turn the dataclass into a command line.
        names = dict.fromkeys([field.metadata["flag"] or field.name, field.name])
        action = groups[title].add_argument(
            *("--" + (prefix + name).replace("_", "-") for name in names),
            dest=prefix + field.name,
            default=default,
            help=field.metadata["help"] + shown,
            **(_implied_parsing(default) | field.metadata["parsing"]),
        )
        action.secret = field.metadata["secret"]


def is_secret(action: argparse.Action) -> bool:
    return getattr(action, "secret", False)


def did_you_mean(word: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """The end of a message about a wrong name. Empty if no right one is near."""
    word, known = word.lower(), list(known)
    longer = [name for name in known if len(word) > 3 and word in name]
    for names, cutoff in (known, 0.85), (longer, 0), (known, 0.65):
        if nearest := get_close_matches(word, names, 1, cutoff):
            return f"; did you mean {spell(nearest[0])}?"
    return ""


def read_flags(args: object, settings: type[T], *, prefix: str = "") -> T:
    """A setting that is missing, or None, keeps its default."""
    names = [field.name for field in dataclasses.fields(cast(Any, settings))]
    values = {name: getattr(args, prefix + name, None) for name in names}
    return settings(**{name: value for name, value in values.items() if value is not None})


def bounded(kind: Callable[[str], float], low: float, high: float = 2**63) -> Callable[[str], Any]:
    """An argparse type for a number in a range."""

    def number(text: str) -> float:
        try:
            value = _read_number(text, kind)
        except ValueError:
            expected = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"must be {expected}, not {text[:40]!r}") from None
        if not low <= value <= high:
            bounds = f"at least {low}" if high == 2**63 else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return number


def json_mapping(text: str) -> dict[str, Any]:
    """An argparse type for a setting that the file can also write as a YAML mapping."""
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("must be a JSON object, or a mapping in the file")


PORT = bounded(int, 0, 65535)
COUNT = bounded(int, 1)
INTERVAL = bounded(float, 0.001)


def _read_number(text: str, kind: Callable[[str], float]) -> float:
    try:
        return kind(text)
    except ValueError:
        # Templates and JSON writers spell whole numbers as 1e+06 and 8.0.
        if float(text).is_integer():
            return int(float(text))
        raise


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
