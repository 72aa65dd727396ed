"""The examples that need a setting of their own, and have no test beside their subject."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.clusters import control
from tests.support.docs import example


async def test_the_route_header_has_the_documented_fields(start):
    cluster = await start(count=2)
    answer = await cluster.post("/generate", {"text": "Hi"}, headers={"X-Tokenway-Explain": "1"})
    [documented] = json.loads(example("routing.md", "held_ms"))
    [leg] = json.loads(answer.headers["X-Tokenway-Route"])
    assert leg.keys() == documented.keys()


async def test_the_store_is_read_as_documented(start, tmp_path):
    cluster = await start(sim={"output_store_dir": tmp_path})
    asked = {"return_routed_experts": True, "return_outputs_via_store": True}
    names = {"reply": await cluster.whole("/generate", {"input_ids": [1, 2, 3], **asked})}
    exec(example("workers.md", "np.load"), names)
    tokens = [1, 2, 3, *names["reply"]["output_ids"]]
    assert (names["experts"] == cluster.worker.expected_rows("routed_experts", tokens)[:-1]).all()


async def test_the_simulator_is_steered_as_documented(start):
    cluster = await start(sim={"vocab_size": 2000}, disable_retries=True)
    controls = json.loads(example("workers.md", '"script"'))["simulator"]
    body = {"input_ids": [1], "sampling_params": control(**controls), "stream": True}
    answer = await cluster.post("/generate", body)
    *_, last, ending = answer.events
    assert (last["output_ids"], list(ending)) == (controls["script"], ["error"])


def test_the_export_brings_the_old_import_name():
    script = example("rl.md", "compat-path") + "; python -c 'import sglang_router'"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    assert subprocess.run(["sh", "-c", script], env={**os.environ, "PATH": path}).returncode == 0
