"""Settings from the command line."""

import re
from collections.abc import Iterator, Sequence

from tokenway.config.sources.given import Given, Words
from tokenway.options import ConfigError


def read_command_line(arguments: Sequence[str], passed_on: str | None) -> Iterator[Given]:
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
        yield Given(flag, Words(words), "--")
