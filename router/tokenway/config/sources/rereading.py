"""What it takes to tell, later on, whether a file has changed and how."""

import argparse
import hashlib
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tokenway.config.sources.raw import RawSetting, Value


@dataclass(frozen=True, slots=True)
class ConfigFile:
    """The file of --config, as it was when it was read."""

    path: str
    digest: str | None
    written: Mapping[str, RawSetting]  # by field
    overridden: Container[str]  # the fields that a flag or a variable has set
    values: argparse.Namespace  # those of the other fields
    read_again: Callable[[], "ConfigFile"]

    def differences(self, other: "ConfigFile") -> list[str]:
        """The fields that the two do not write alike."""
        both = {**other.written, **self.written}
        return [name for name in both if self._value(name) != other._value(name)]

    def _value(self, name: str) -> Value | None:
        return self.written[name].value if name in self.written else None


def digest_of(paths: Iterable[str]) -> str | None:
    """The beginning of what `cat PATHS | sha256sum` prints. None if one cannot be read twice."""
    files = [Path(path).expanduser() for path in paths]
    try:
        if all(file.is_file() for file in files):  # and so no pipe
            return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
    except OSError:
        pass
    return None
