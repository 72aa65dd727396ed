import argparse
import asyncio
import json
import os
import pickle
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.support.processes import TOKENWAY, free_port, tokenway, wait_until_ready
from tests.support.simulators import read_output, simulator
from tokenway.launch_router import RouterArgs

EXAMPLE = Path(__file__).parents[2] / "docs/examples/rl_loop.py"


async def test_the_example_loses_no_token_across_a_weight_update(start, tiny_model):
    sim = {"protocol": "http", "decode_step_seconds": 0.015}
    async with simulator(tiny_model, **sim) as one, simulator(tiny_model, **sim) as two:
        flags = ["--port", str(free_port()), "--router-policy", "round_robin"]
        flags += ["--weights", str(tiny_model)]
        process = await asyncio.create_subprocess_exec(
            sys.executable, EXAMPLE, one.url, two.url, *flags, stdout=subprocess.PIPE
        )
        output, _ = await process.communicate()
        generated = one.tokens_generated + two.tokens_generated

    rollouts, uninterrupted = json.loads(output), await start()
    assert generated == 4 * 200
    for index, rollout in enumerate(rollouts):
        body = {"input_ids": [10 + index, 20, 30], "sampling_params": {"max_new_tokens": 200}}
        assert rollout["ids"] == (await uninterrupted.whole("/generate", body))["output_ids"]
        old, new = rollout["versions"]
        assert (old["version"], old["start"]) == ("default", 0)
        assert new == {"version": "step-1", "start": old["end"], "end": 200}
        assert (len(rollout["logprobs"]), rollout["expert_bytes"]) == (200, 202 * 4 * 2 * 4)


def test_a_trainers_parser_gets_prefixed_flags_that_leave_its_own_alone():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model-path", default="the trainer's")
    RouterArgs.add_cli_args(parser, use_router_prefix=True, exclude_host_port=True)
    line = "--router-assignment-mode min_load --router-dp-aware --router-api-key hush"
    args = parser.parse_args([*line.split(), "--router-prefill", "http://p:1", "9000"])

    router_args = pickle.loads(pickle.dumps(RouterArgs.from_cli_args(args, use_router_prefix=True)))
    assert router_args == RouterArgs(
        assignment_mode="min_load",
        dp_aware=True,
        api_key="hush",
        prefill_urls=[("http://p:1", 9000)],
    )
    assert "hush" not in repr(router_args)


def test_the_old_import_name_is_opt_in():
    probe = [sys.executable, "-c", "import sglang_router; print(sglang_router.__version__)"]
    assert subprocess.run(probe, capture_output=True).returncode == 1
    path = subprocess.check_output([*TOKENWAY, "compat-path"], text=True).strip()
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([path, os.environ.get("PYTHONPATH", "")])}
    assert subprocess.check_output(probe, env=env, text=True) == "0.3.2\n"
    as_verl = "from sglang_router.launch_server import RouterArgs, launch_router"
    as_verl += "; RouterArgs(worker_urls=[], balance_abs_threshold=0, log_level='warn').check()"
    subprocess.run([sys.executable, "-c", as_verl], env=env, check=True)

    port = free_port()
    line = f"--port {port} --prometheus-port 0 --request-timeout-secs 14400 --disable-health-check"
    command = [sys.executable, "-m", "sglang_router.launch_router", *line.split()]
    with subprocess.Popen(command, env=env) as router:
        try:
            wait_until_ready(f"http://127.0.0.1:{port}", router, path="/health")
        finally:
            router.terminate()
    assert router.returncode == 0


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_default_simulator_serves_a_store_reference(tiny_model, protocol):
    port, worker_port = free_port(), free_port()
    sim = ["--engine", "sim", "--model-path", tiny_model, "--protocol", protocol]
    flags = ["--worker-urls", f"{protocol}://127.0.0.1:{worker_port}", "--prometheus-port", 0]
    body = (
        b'{"input_ids": [1, 2, 3], "return_routed_experts": true, "return_outputs_via_store": true}'
    )
    with (
        tokenway("worker", "--port", worker_port, *sim) as worker,
        tokenway("serve", "--port", port, *flags) as router,
    ):
        wait_until_ready(f"http://127.0.0.1:{port}", router)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/generate", body) as response:
            ref = json.load(response)["meta_info"]["output_store_ref"]
        assert ref["fields"] == {"routed_experts": {"dtype": "int32", "shape": [130, 4, 2]}}
        assert read_output(ref, "routed_experts").shape == (130, 4, 2)
        worker.terminate()
        worker.wait(30)
        assert not Path(ref["directory"]).exists()
