"""Settings as they were written, on the command line or in the environment, before any check."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tokenway.config.options import ConfigError


class Words(tuple[str, ...]):
    """What follows a flag on the command line."""


Value = Words | str | list["Value"] | dict[str, "Value"]


class Section(dict[str, Value]):
    """A mapping in a file."""

    places: dict[str, str]
    """The file and line of each key."""


@dataclass(frozen=True, slots=True)
class RawSetting:
    written: str
    value: Value | None
    """None leaves the setting alone."""
    prefix: str = ""
    place: str | None = None
    """The file and line, if it is in a file."""

    @property
    def name(self) -> str:
        return plain_name(self.written.removeprefix(self.prefix))

    @property
    def origin(self) -> str:
        # What follows a name without a space could be a secret.
        written = re.sub(r"([^\w. -]).*", r"\1...", self.written, flags=re.DOTALL)
        written = re.sub(r" .*", " ...", written)
        return f"{written} ({self.place})" if self.place else written

    def respell(self, name: str) -> str:
        """Another setting's name, as it would be written here."""
        if self.prefix.isupper():
            return self.prefix + name.upper()
        return self.prefix + (name.replace("_", "-") if self.prefix else name)


def plain_name(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_").lower()


def read_command_line(arguments: Sequence[str], passed_on: str | None) -> Iterator[RawSetting]:
    """`passed_on` names the setting, if there is one, that takes everything after `--`."""
    uses: list[list[str]] = []
    for index, argument in enumerate(arguments):
        if argument == "--":
            uses.append([passed_on or argument, *arguments[index + 1 :]])
            break
        if re.match("--?[A-Za-z]", argument):
            uses.append(argument.split("=", 1))
        elif uses:
            uses[-1].append(argument)
        else:
            raise ConfigError(
                "the first argument is no flag; a file is given with --config FILE, "
                "and a model with --model-path"
            )
    for flag, *words in uses:
        yield RawSetting(flag, Words(words), "--")


ROUTER_PREFIX, WORKER_PREFIX = "TOKENWAY_", "TOKENWAY_WORKER_"

# Kubernetes describes each Service in variables that start with its name, which can be ours.
_SERVICE_LINK = re.compile(
    r"\w+_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)=.*"
    r"|\w+_PORT=(tcp|udp|sctp)://.*"
)
_TESTS_PREFIX = "TOKENWAY_TESTS_"


def read_environment(prefix: str) -> Iterator[RawSetting]:
    for variable, text in sorted(os.environ.items()):
        is_ours = variable.startswith(prefix) and not variable.startswith(_TESTS_PREFIX)
        if is_ours and not _SERVICE_LINK.fullmatch(f"{variable}={text}"):
            yield RawSetting(variable, text, prefix)
