"""A setting as it was written, before it is known to be right."""

import re
from dataclasses import dataclass


class Words(tuple[str, ...]):
    """What follows a flag on the command line."""


Value = Words | str | list["Value"] | dict[str, "Value"]


@dataclass(frozen=True, slots=True)
class Given:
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
