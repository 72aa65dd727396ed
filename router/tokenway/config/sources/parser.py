"""A parser whose every flag can also come from the environment or a file."""

import argparse
import json
import logging
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tokenway.config.options import ConfigError, did_you_mean, is_secret, json_mapping
from tokenway.config.sources.other_routers import MissingFlag
from tokenway.config.sources.raw import (
    RawSetting,
    Value,
    Words,
    plain_name,
    read_command_line,
    read_environment,
)
from tokenway.config.sources.rereading import ConfigFile, digest_of

logger = logging.getLogger(__name__)

_SWITCH = dict.fromkeys(["true", "yes", "on", "1"], True)


class SettingsParser(argparse.ArgumentParser):
    """argparse holds the definitions and writes --help. Values take one path from all sources."""

    def __init__(
        self,
        prog: str,
        description: str,
        prefix: str,
        find_missing_flag: Callable[[str], MissingFlag | None] = lambda _: None,
    ) -> None:
        super().__init__(
            prog,
            usage="%(prog)s [FLAG ...]",
            description=f"{description} Each flag, such as --log-level, is also a variable "
            f"({prefix}LOG_LEVEL) and a key of the --config file (log_level). A flag wins over a "
            "variable, and a variable over the file.",
        )
        self.add_argument("--config", metavar="FILE", help="a YAML file of settings")
        self.prefix = prefix
        self.neighbour: SettingsParser | None = None
        """Another command whose variables may share the environment."""
        self.file: ConfigFile | None = None  # once it has been read
        self._find_missing_flag = find_missing_flag
        self._origins: dict[argparse.Action, RawSetting] = {}

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        namespace = self.read_flags_only(arguments)
        self.complete(namespace, settled={action.dest for action in self._origins})
        return namespace

    def read_flags_only(self, arguments: Sequence[str]) -> argparse.Namespace:
        passed_on = next((a.dest for a in self._actions if not a.option_strings), None)
        flags = list(read_command_line(arguments, passed_on))
        namespace = self.parse_args([f.written for f in flags if f.written in ("-h", "--help")])
        self._take(flags, namespace, settled=())
        return namespace

    def complete(self, namespace: argparse.Namespace, settled: set[str]) -> None:
        """Fill in from the environment, then from the file, whatever is not settled."""
        self._take(read_environment(self.prefix), namespace, settled)
        if namespace.config is not None:
            settled = settled | {action.dest for action in self._origins}
            self.file = self._take_file(namespace.config, namespace, settled)

    @contextmanager
    def naming_origins(self) -> Iterator[None]:
        """Later checks speak of flags. This adds the variable or the line that stood for each."""
        try:
            yield
        except ConfigError as error:
            named = set(re.findall(r"--[a-z][\w-]*", str(error)))
            origins = [
                given.origin
                for action, given in self._origins.items()
                if named.intersection(action.option_strings) and not isinstance(given.value, Words)
            ]
            if origins:
                raise ConfigError(f"{error} [set by {'; '.join(origins)}]") from None
            raise

    def _take_file(self, path: str, namespace: argparse.Namespace, settled: set[str]) -> ConfigFile:
        from tokenway.config.sources.file import read_file

        def read_again() -> ConfigFile:
            return self._take_file(path, self.parse_args([]), settled)

        digest = digest_of([path])
        written = self._take(read_file(path), namespace, settled)
        by_field = {action.dest: given for action, given in written.items()}
        return ConfigFile(path, digest, by_field, settled, namespace, read_again)

    def _settings(self) -> Mapping[str, argparse.Action]:
        return {
            plain_name(name): action
            for action in self._actions
            for name in action.option_strings or [action.dest]
            if action.dest != "help"
        }

    def _take(
        self, source: Iterable[RawSetting], namespace: argparse.Namespace, settled: Container[str]
    ) -> dict[argparse.Action, RawSetting]:
        settings, seen = self._settings(), dict[argparse.Action, RawSetting]()
        for given in source:
            action = settings.get(given.name)
            if action is None:
                self._note_unknown(given)
                continue
            if action in seen and not isinstance(given.value, Words):
                raise ConfigError(f"{given.origin}: already set by {seen[action].origin}")
            if action.dest == "config" and given.place:
                raise ConfigError(f"{given.origin}: one file cannot name another")
            seen[action] = given
            if action.dest not in settled:
                self._store(given, action, namespace)
        return seen

    def _store(
        self, given: RawSetting, action: argparse.Action, namespace: argparse.Namespace
    ) -> None:
        is_blank = isinstance(given.value, str) and not given.value.strip()
        if is_blank and is_secret(action):
            # A key that failed to arrive must not leave the door open.
            raise ConfigError(f"{given.origin}: is empty; give it a value, or leave it out")
        if given.value is None or is_blank:
            return
        try:
            store(given.value, action, self, namespace)
        except BadValue as error:
            reason = str(error)
            if is_secret(action) and not re.match("needs a value|takes one value", reason):
                reason = "has a value that cannot be used"
            raise ConfigError(f"{given.origin}: {reason}") from None
        self._origins[action] = given

    def _note_unknown(self, given: RawSetting) -> None:
        is_variable = given.prefix == self.prefix
        if missing := self._find_missing_flag(given.name):
            message, is_fatal = missing.message, not missing.is_harmless
        elif is_variable and self.neighbour and self.neighbour._has_variable(given.written):
            return
        else:
            hint = did_you_mean(given.name, self._settings(), given.respell)
            if isinstance(given.value, dict) and (not hint or self._holds_settings(given.value)):
                hint = "; the file has no sections, so write each setting at the top level"
            message, is_fatal = f"no such setting{hint}", True
        # Other programs, such as clients, may keep variables under our name.
        if is_fatal and not is_variable:
            raise ConfigError(f"{given.origin}: {message}")
        logger.warning("%s: %s", given.origin, message)

    def _holds_settings(self, section: dict[str, Any]) -> bool:
        return any(RawSetting(str(key), None, "").name in self._settings() for key in section)

    def _has_variable(self, variable: str) -> bool:
        return RawSetting(variable, None, self.prefix).name in self._settings()


_SWITCH |= dict.fromkeys(["false", "no", "off", "0"], False)


class BadValue(Exception):
    """The message follows the setting's name."""


def store(
    value: Value,
    action: argparse.Action,
    parser: argparse.ArgumentParser,
    namespace: argparse.Namespace,
) -> None:
    if action.type is json_mapping and not isinstance(value, Words | str):
        if not isinstance(value, dict):
            raise BadValue("takes a mapping, not a list")
        setattr(namespace, action.dest, value)
        return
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
