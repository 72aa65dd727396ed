"""Follows each guide from top to bottom as a reader does, on ports of its own."""

import base64
import json
import os
import re
import shlex
import socket
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack

import pytest

from tests.support.docs import EXAMPLES
from tests.support.processes import free_port, tokenway, wait_until_ready
from tests.support.tools import program

GUIDES = ("serving.md", "rollouts.md")
_PORT = re.compile(r"(?:29|30|31)00\d")


def wait_until_listening(port, process):
    deadline = time.monotonic() + 90
    while True:
        assert process.poll() is None and time.monotonic() < deadline
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)


@pytest.fixture
def follow():
    """Gives what each of the page's curl commands printed."""
    ports = defaultdict(lambda: str(free_port()))

    def run(page, **variables):
        assert page in GUIDES
        env = os.environ | variables | {"TOKENWAY_PROMETHEUS_PORT": ports["29000"]}
        starting, printed = {}, []
        for command in (example.text for example in EXAMPLES if example.page == page):
            name, *words = shlex.split(_PORT.sub(lambda port: ports[port[0]], command))
            if name == "tokenway":
                assert words.pop() == "&"
                process = running.enter_context(tokenway(*words, env=env))
                starting[int(words[words.index("--port") + 1])] = process
                continue
            for port, process in starting.items():
                wait_until_listening(port, process)
                if "--worker-urls" in process.args:
                    wait_until_ready(f"http://127.0.0.1:{port}", process)
            starting.clear()
            assert name == "curl"
            curl = [program("curl"), "--fail", "--silent", "--show-error", *words]
            printed.append(subprocess.check_output(curl, text=True, timeout=60))
        return printed

    with ExitStack() as running:
        yield run


def test_serving_a_fleet(follow, tiny_model):
    _, chat, _, listed, added, metrics = follow(
        "serving.md", TOKENWAY_WORKER_MODEL_PATH=str(tiny_model)
    )
    head, _, body = chat.partition("\n\n")
    [leg] = json.loads(re.search("X-Tokenway-Route: (.*)", head)[1])
    [kept] = json.loads(listed)["urls"]
    assert json.loads(body)["usage"]["completion_tokens"] == 8
    assert leg["worker"] in {kept, json.loads(added)["url"]}
    assert 'tokenway_requests_total{route="/v1/chat/completions",status="200"} 1' in metrics
    assert len(re.findall(r"^tokenway_worker_healthy\{", metrics, re.MULTILINE)) == 2


def test_rolling_out_for_a_trainer(follow):
    _, first, *_, second = follow("rollouts.md")
    first, second = json.loads(first), json.loads(second)
    meta = first["meta_info"]
    assert [entry[1] for entry in meta["output_token_logprobs"]] == first["output_ids"]
    assert len(first["output_ids"]) == 8
    row_bytes = 4 * 2 * 4  # the simulator's layers, experts for a token, and bytes for an id
    assert len(base64.b64decode(meta["routed_experts"])) == 10 * row_bytes
    assert (meta["weight_version"], second["meta_info"]["weight_version"]) == ("default", "step-1")
