"""The ways in which the router may differ from the engine, read from the table in the docs."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

_PAGE = Path(__file__).resolve().parents[3] / "docs" / "engines.md"
_HEADING = "| Runs | Cases | Fields | Why they differ |"


class Deliberate(NamedTuple):
    """Each member is a list of patterns. A field is matched by the last part of its path."""

    runs: list[str]
    cases: list[str]
    fields: list[str]

    def covers(self, run: str, case: str, field: str) -> bool:
        names = run, case.removesuffix(" streamed"), field.rpartition(".")[2].strip("[]")
        return all(
            any(fnmatchcase(name, pattern) for pattern in patterns)
            for name, patterns in zip(names, self, strict=True)
        )


def read_deliberate() -> list[Deliberate]:
    table = _PAGE.read_text().split(_HEADING)[1].partition("\n\n")[0]
    return [
        Deliberate(*(re.findall("`(.+?)`", cell) for cell in line.split("|")[1:4]))
        for line in table.strip().splitlines()[1:]
    ]
