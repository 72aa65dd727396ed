"""`tokenway up` with the real model, which is downloaded once."""

import json
import signal
import subprocess
import urllib.request
from contextlib import contextmanager

import psutil
import pytest

from tests.support.processes import free_port, tokenway
from tokenway.cli.up import agent_lines
from tokenway.fleet.hub import DEFAULT_MODEL

GREEDY = {
    "text": "The capital of France is",
    "sampling_params": {"temperature": 0, "max_new_tokens": 6},
    "return_logprob": True,
    "logprob_start_len": 0,
}


@contextmanager
def up(*flags):
    port = free_port()
    flags = ["--port", port, "--prometheus-port", 0, *flags]
    with tokenway("up", *flags, stdout=subprocess.PIPE) as process:
        curl = next(line for line in process.stdout if "curl" in line)
        yield process, f"http://127.0.0.1:{port}", curl


def generate(url):
    with urllib.request.urlopen(url + "/generate", json.dumps(GREEDY).encode()) as response:
        return json.load(response)


@pytest.mark.timeout(600)
def test_a_pair_says_what_one_worker_says_and_all_stop_together(transport):
    with up("--grpc-transport", transport) as (process, url, curl):
        single = generate(url)
        assert url + "/v1/chat/completions" in curl
        lines = [next(process.stdout).strip() for _ in range(7)]
        assert lines[3:] == agent_lines(url, DEFAULT_MODEL, has_key=False)
        children = psutil.Process(process.pid).children()
        process.kill()
        assert psutil.wait_procs(children, timeout=20)[1] == []

    with up("--grpc-transport", transport, "--pair") as (process, url, _):
        pair = generate(url)
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert (process.wait(20), len(children)) == (0, 2)
        assert not any(child.is_running() for child in children)

    assert single["text"].startswith(" Paris")
    assert pair["output_ids"] == single["output_ids"]
    for name in ("input_token_logprobs", "output_token_logprobs"):
        values = [entry[0] for entry in single["meta_info"][name]]
        assert [entry[0] for entry in pair["meta_info"][name]] == pytest.approx(values, abs=1e-4)
