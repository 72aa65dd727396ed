import json
import subprocess
import sys
from pathlib import Path

import pytest

CHAOS = Path(__file__).parents[2] / "scripts" / "chaos"
REQUESTS = 400


@pytest.mark.skipif(sys.platform != "linux", reason="the script reads Linux's process accounting")
def test_no_request_is_lost_while_workers_are_killed_and_frozen(tiny_model, tmp_path):
    figures = tmp_path / "figures.json"
    flags = f"--only tokenway --layout single --seed 1 --requests {REQUESTS}".split()
    run = subprocess.run(
        [sys.executable, CHAOS, *flags, "--model-path", tiny_model, "--json", figures],
        capture_output=True,
        text=True,
        timeout=110,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    [outcome] = json.loads(figures.read_text())
    assert outcome["faults"] == {"kill": 1, "freeze": 1}
    assert outcome["resumed"], "no fault hit a request in the middle of its reply"
    assert outcome["hung_up"] > 0
    assert (outcome["poisons"], outcome["unready"]) == (2, 0)
    assert (outcome["stuck"], outcome["stuck_kept"]) == (5, 0)
    assert outcome["identical"] + outcome["hung_up"] == REQUESTS
    assert outcome["after"]["tasks"] is not None
