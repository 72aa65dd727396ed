import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "scripts" / "bench"
# Stands in for SMG. Its own chat template gives wrong chat replies, and leaves /generate alone.
PEER = """#!/bin/sh
[ "$1" = --version ] && echo 0 && exit
shift
exec '{python}' -m tokenway serve --chat-template '{template}' "$@"
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the script reads Linux's process accounting")
def test_a_wrong_reply_costs_only_that_routers_figure_in_that_row(tiny_model, tmp_path):
    peer, template, figures = tmp_path / "peer", tmp_path / "chat.jinja", tmp_path / "figures.json"
    template.write_text("{{ messages[0].content }}")
    peer.write_text(PEER.format(python=sys.executable, template=template))
    peer.chmod(0o755)
    flags = ["--only", "stream", "relay", "--scale", "0.02", "--rounds", "2", "--smg", peer]
    run = subprocess.run(
        [sys.executable, BENCH, *flags, "--model-path", tiny_model, "--json", figures],
        capture_output=True,
        text=True,
        timeout=110,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    stream, relay = json.loads(figures.read_text())["cpu"]
    assert stream["runs"].keys() == {"Tokenway", "Floor"}
    assert [trial["units"] for trial in stream["runs"]["Floor"]["trials"]] == [3 * 3] * 2
    assert [len(each["trials"]) for each in relay["runs"].values()] == [2, 2]
    assert "`stream`: SMG failed: `wrong reply: prompt_tokens is" in run.stdout
    stream_line, relay_line = re.findall(r"^\| `\w+`: .*", run.stdout, re.MULTILINE)
    assert "none: see the failures" in stream_line
    assert "≤ 1.0, m" in relay_line
