"""Reads a value as its flag would, wherever it was written."""

import argparse
import json
import re
from typing import Any

from tokenway.config.sources.given import Value, Words
from tokenway.options import did_you_mean

_SWITCH = dict.fromkeys(["true", "yes", "on", "1"], True)
_SWITCH |= dict.fromkeys(["false", "no", "off", "0"], False)


class BadValue(Exception):
    """The message follows the setting's name."""


def store(
    value: Value,
    action: argparse.Action,
    parser: argparse.ArgumentParser,
    namespace: argparse.Namespace,
) -> None:
    for words in _uses(value, action):
        if action.nargs == 0:
            if _is_on(words):
                action(parser, namespace, [])
            elif action.default is not argparse.SUPPRESS:
                setattr(namespace, action.dest, action.default)
            continue
        if not words and action.nargs != "*":
            raise BadValue("needs a value")
        if len(words) > 1 and action.nargs is None:
            raise BadValue(f"takes one value, not {len(words)}")
        values = [_convert(word, action) for word in words]
        try:
            action(parser, namespace, values[0] if action.nargs is None else values)
        except argparse.ArgumentError as error:
            raise BadValue(error.message) from None


def _uses(value: Value, action: argparse.Action) -> list[list[str]]:
    """The words that follow the flag, each time that it would be given."""
    if isinstance(value, Words):
        return [list(value)]
    takes_groups = isinstance(action.metavar, tuple)
    if action.nargs not in ("*", "+") and not isinstance(action, argparse._AppendAction):
        if not isinstance(value, str):
            raise BadValue("takes one value, not a list or a mapping")
        return [[value.strip()]]
    if isinstance(value, str):
        # A --fault has commas of its own, and so can the flags that are passed on to an engine.
        has_commas = action.nargs is None or not action.option_strings
        value = _split(value, "[,\n]" if takes_groups else r"\s" if has_commas else r"[\s,]")
    if isinstance(value, dict):
        if not isinstance(action.default, dict):
            raise BadValue("takes a list, not a mapping")
        if blank := [key for key, item in value.items() if not item]:
            raise BadValue(f"has no value for {_quote(blank[0])}")
        value = [f"{key}={_text(item)}" for key, item in value.items()]
    if takes_groups:
        groups = (item if isinstance(item, list) else _text(item).split() for item in value)
        return [[_text(word) for word in group] for group in groups]
    words = [word for item in value if (word := _text(item))]
    return [words] if words and action.nargs else [[word] for word in words]


def _split(text: str, separator: str) -> Any:
    if not text.lstrip().startswith(("[", "{")):
        return [item for item in re.split(separator, text) if item.strip()]
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except ValueError:
        raise BadValue("starts like JSON, but is not JSON") from None


def _text(item: Value) -> str:
    if not isinstance(item, str):
        raise BadValue("holds an item that is not plain text")
    return item.strip()


def _is_on(words: list[str]) -> bool:
    if len(words) > 1:
        raise BadValue(f"takes true, false or nothing, not {len(words)} values")
    text = words[0] if words else "true"
    if text.lower() not in _SWITCH:
        raise BadValue(f"must be true or false, not {_quote(text)}")
    return _SWITCH[text.lower()]


def _convert(word: str, action: argparse.Action) -> Any:
    try:
        value = action.type(word) if callable(action.type) else word
    except argparse.ArgumentTypeError as error:
        raise BadValue(str(error)) from None
    except ValueError:
        raise BadValue(f"cannot be {_quote(word)}") from None
    if action.choices is not None and value not in action.choices:
        choices = [str(choice) for choice in action.choices]
        wrong = f"must be one of {', '.join(choices)}, not {_quote(word)}"
        raise BadValue(wrong + did_you_mean(word, choices))
    return value


def _quote(text: str) -> str:
    return "a URL with a password" if "@" in text else repr(text[:200])
