"""A parser whose every flag can also come from the environment or a file."""

import argparse
import logging
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tokenway.config.sources.command_line import read_command_line
from tokenway.config.sources.environment import read_environment
from tokenway.config.sources.given import Given, Words, plain_name
from tokenway.config.sources.other_routers import Absence
from tokenway.config.sources.values import BadValue, store
from tokenway.options import ConfigError, did_you_mean, is_secret

logger = logging.getLogger(__name__)


class SettingsParser(argparse.ArgumentParser):
    """argparse holds the definitions and writes --help. Values take one path from all sources."""

    def __init__(
        self,
        prog: str,
        description: str,
        prefix: str,
        find_absence: Callable[[str], Absence | None] = lambda _: None,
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
        self._find_absence = find_absence
        self._origins: dict[argparse.Action, Given] = {}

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
            from tokenway.config.sources.file import read_file

            settled = settled | {action.dest for action in self._origins}
            self._take(read_file(namespace.config), namespace, settled)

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

    def _settings(self) -> Mapping[str, argparse.Action]:
        return {
            plain_name(name): action
            for action in self._actions
            for name in action.option_strings or [action.dest]
            if action.dest != "help"
        }

    def _take(
        self, source: Iterable[Given], namespace: argparse.Namespace, settled: Container[str]
    ) -> None:
        settings, seen = self._settings(), dict[argparse.Action, Given]()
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

    def _store(self, given: Given, action: argparse.Action, namespace: argparse.Namespace) -> None:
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

    def _note_unknown(self, given: Given) -> None:
        is_variable = given.prefix == self.prefix
        if absence := self._find_absence(given.name):
            message, is_fatal = absence.message, not absence.is_harmless
        elif is_variable and self.neighbour and self.neighbour._has_variable(given.written):
            return
        else:
            hint = did_you_mean(given.name, self._settings(), given.respell)
            if isinstance(given.value, dict) and not hint:
                hint = "; the file has no sections, so write each setting at the top level"
            message, is_fatal = f"no such setting{hint}", True
        # Other programs, such as clients, may keep variables under our name.
        if is_fatal and not is_variable:
            raise ConfigError(f"{given.origin}: {message}")
        logger.warning("%s: %s", given.origin, message)

    def _has_variable(self, variable: str) -> bool:
        return Given(variable, None, self.prefix).name in self._settings()
