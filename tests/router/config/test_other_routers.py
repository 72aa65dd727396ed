"""Holds the tables of docs/deployment.md to what the router does with each flag."""

import re
from fnmatch import fnmatch
from pathlib import Path

import pytest

from tokenway.cli import router_parser
from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError

HERE = Path(__file__).parent
THEIRS = (HERE / "other_routers_flags.txt").read_text().partition("\n")[2].split()
MOVING = (HERE.parents[2] / "docs/deployment.md").read_text().partition("\n## Moving from")[2]
OURS = {flag for action in router_parser("", "")._actions for flag in action.option_strings}


def rows(title):
    """Each flag of theirs that a table covers, with the table's note on it."""
    table = MOVING.partition(f"### {title}\n")[2].partition("\n#")[0]
    found = []
    for patterns, note in re.findall(r"^\| (`.*?) \|(.*)\|$", table, re.MULTILINE):
        for pattern in re.findall("`--(.*?)`", patterns):
            flags = [f"--{flag}" for flag in THEIRS if fnmatch(flag, pattern)]
            assert flags, pattern
            found += [(flag, note.strip()) for flag in flags]
    return found


def test_each_flag_is_in_one_row():
    titles = ["The same", "Renamed", "Ignored", "Refused"]
    assert sorted(flag[2:] for title in titles for flag, _ in rows(title)) == THEIRS


def test_the_same_flags_are_those_that_we_share():
    assert {flag for flag, _ in rows("The same")} == OURS & {f"--{flag}" for flag in THEIRS}


def test_the_advice_names_only_flags_that_exist():
    notes = [note for title in ("Ignored", "Refused", "Renamed") for _, note in rows(title)]
    advised = set(re.findall(r"`(--[\w-]+)", " ".join(notes)))
    assert advised - OURS == {"--served-model-name"}


def test_a_renamed_flag_is_refused_with_its_name_here(read):
    for flag, name in rows("Renamed"):
        with pytest.raises(ConfigError, match=f"^{flag}: Tokenway calls it {name.strip('`')}$"):
            read([flag, "1"])


def test_ignored_flags_are_named_and_their_values_skipped(read, warnings):
    words = [word for flag, _ in rows("Ignored") for word in (flag, "1", "2")]
    assert read([*words, "--port", "1"]) == RouterConfig(port=1)
    assert warnings == [f"{flag}: has no effect. {note}" for flag, note in rows("Ignored")]


def test_a_refused_flag_is_named_with_what_to_do(read):
    for flag, note in rows("Refused"):
        with pytest.raises(ConfigError) as raised:
            read([flag, "hush"])
        assert str(raised.value) == f"{flag}: is not supported. {note}"
