"""Follows each guide from top to bottom as a reader does, in one shell and on ports of its own."""

import base64
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest
import yaml

from tests.support.docs import EXAMPLES, ROOT
from tests.support.processes import free_port
from tests.support.tools import program

GUIDES = ("serving.md", "rollouts.md", "sharing.md")
_PORT = re.compile(r"(?:29|30|31)00\d")
_END = "exit status of the command: "


class Reader:
    """It types into a shell. A command must succeed, or get the status that its comment gives."""

    def __init__(self, shell, metrics_port):
        self._shell = shell
        self._metrics_port = metrics_port
        self._starting = {}  # the command and process id of each server, by port
        self._router = None
        self._is_early = False
        curl = f"{program('curl')} --fail-with-body --silent --show-error --max-time 60"
        self._type(f'set -o pipefail; curl() {{ {curl} "$@" 2>&1; }}')

    def save(self, text):
        """Its first line names the file."""
        self._type(f"cat > {text.split()[1]} <<'END'\n{text}END")

    def run(self, command):
        if command.startswith("tokenway "):
            pid = self._type(f"{command} echo $!")[1].strip()
            self._starting[re.search(r"--port (\d+)", command)[1]] = command, pid
            return None
        self._wait_for_servers()
        if command.startswith("sleep "):  # The next command is repeated until it works instead.
            self._type(f"kill -HUP {self._router}")
            self._is_early = True
            return None
        if command.endswith("&"):
            self._type(command.replace("curl", program("curl"), 1))
            opened = "tokenway_open_requests $(jobs -r | grep -c curl)"
            self._until(f'curl localhost:{self._metrics_port}/metrics | grep "^{opened}"')
            return None
        seconds, self._is_early = 30 * self._is_early, False
        return self._until(command, seconds)

    def _wait_for_servers(self):
        for port, (command, pid) in self._starting.items():
            is_up = f": 2> /dev/null < /dev/tcp/127.0.0.1/{port}"
            if command.startswith("tokenway serve"):
                self._router = pid
                all_healthy = r'"healthy_workers":(.),"total_workers":\1'
                is_up = f"{{ curl localhost:{port}/readiness; :; }} | grep -E '{all_healthy}'"
            self._until(f"! kill -0 {pid} || {is_up}", 90)
            self._until(f"kill -0 {pid}", 0)
        self._starting.clear()

    def _until(self, command, seconds=30):
        deadline, refusal = time.monotonic() + seconds, re.search(r"# (\d+)$", command)
        while True:
            status, printed = self._type(command)
            if f"returned error: {refusal[1]}" in printed if refusal else status == 0:
                return printed
            assert time.monotonic() < deadline, f"{command}\n{printed}"
            time.sleep(0.05)

    def _type(self, command):
        print(f'{command}\nprintf "\\n{_END}$?\\n"', file=self._shell.stdin, flush=True)
        lines = []
        while not (line := self._shell.stdout.readline()).startswith(_END):
            assert line, f"the shell ended at {command}"
            lines.append(line)
        return int(line.removeprefix(_END)), "".join(lines).removesuffix("\n")


@pytest.fixture
def follow(tmp_path):
    """Gives what each of the page's commands printed, unless it is one that takes time."""
    ports = defaultdict(lambda: str(free_port()))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "TOKENWAY_PROMETHEUS_PORT": ports["29000"]}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def run(page, first=":"):
        assert page in GUIDES
        reader, printed = Reader(shell, ports["29000"]), {}
        reader.run(first)
        for example in (example for example in EXAMPLES if example.page == page):
            text = _PORT.sub(lambda port: ports[port[0]], example.text)
            if not example.is_command:
                reader.save(text)
            elif (output := reader.run(text)) is not None:
                printed[len(printed), example.text] = output
        return printed

    with subprocess.Popen("bash", cwd=tmp_path, env=env, process_group=0, **pipes) as shell:
        try:
            yield run
        finally:
            os.killpg(shell.pid, signal.SIGKILL)


def test_serving_a_fleet(follow, tiny_model):
    _, chat, _, listed, added, metrics = follow(
        "serving.md", f"export TOKENWAY_WORKER_MODEL_PATH={tiny_model}"
    ).values()
    head, _, body = chat.partition("\n\n")
    [leg] = json.loads(re.search("X-Tokenway-Route: (.*)", head)[1])
    [kept] = json.loads(listed)["urls"]
    assert json.loads(body)["usage"]["completion_tokens"] == 8
    assert leg["worker"] in {kept, json.loads(added)["url"]}
    labels = 'route="/v1/chat/completions",status="200",tenant="default"'
    assert f"tokenway_requests_total{{{labels}}} 1" in metrics
    assert len(re.findall(r"^tokenway_worker_healthy\{", metrics, re.MULTILINE)) == 2


def test_rolling_out_for_a_trainer(follow):
    _, first, *_, second = follow("rollouts.md").values()
    first, second = json.loads(first), json.loads(second)
    meta = first["meta_info"]
    assert [entry[1] for entry in meta["output_token_logprobs"]] == first["output_ids"]
    assert len(first["output_ids"]) == 8
    row_bytes = 4 * 2 * 4  # the simulator's layers, experts for a token, and bytes for an id
    assert len(base64.b64decode(meta["routed_experts"])) == 10 * row_bytes
    assert (meta["weight_version"], second["meta_info"]["weight_version"]) == ("default", "step-1")


def test_sharing_a_fleet(follow, tiny_model, tmp_path):
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    workers = f"TOKENWAY_WORKER_MODEL_PATH={tiny_model} TOKENWAY_WORKER_CONTEXT_LENGTH=8192"
    printed = follow("sharing.md", f"export {workers} PATH=$PATH:{Path(program('helm')).parent}")

    def output(words):
        return next(text for (_, command), text in printed.items() if words in command)

    assert output("sha256sum").split()[0] in (tmp_path / "shared-fleet/tenants.yaml").read_text()
    cards = json.loads(output("/v1/models -H 'X-Api-Key: k-chat'"))["data"]
    assert [card["id"] for card in cards] == ["llama", "assistant"]
    llama, qwen = map(int, re.findall(r"\d+", output("count_tokens")))
    assert llama > qwen
    cached = re.findall(r"\d+", output("cached_tokens"))
    assert [count != "0" for count in cached] == [False, True, False]
    assert output("cat order").split() == ["chat", "batch"]
    assert re.search(r"Retry-After: \d+.*tokens_per_minute of 2000", output("# 429"), re.DOTALL)

    line = json.loads(output("first_token_seconds"))
    assert (line["tenant"], line["model"], line["completion_tokens"]) == ("batch", "qwen", 4000)
    assert '{kind="completion",model="qwen",tenant="batch"} 4000.0' in output("/metrics")
    assert '{reason="tokens_per_minute",tenant="batch"} 1.0' in output("/metrics")
    rows = json.loads(output("/status"))["tenants"]
    assert [(row["name"], row["refusals"]) for row in rows] == [("chat", 0), ("batch", 1)]

    assert "line 10: priority: must be high, normal or low" in output("not reloaded")
    [draining] = json.loads("{" + output("draining"))["draining"]
    slow = json.loads(output("/workers -H 'X-Api-Key: k-admin'"))["workers"][0]
    assert (draining["url"], draining["load"]) == (slow["url"], 1)
    assert "Access-Control-Allow-Origin: https://chat.example.com" in output("OPTIONS")

    made = {each["kind"]: each for each in yaml.safe_load_all(output("helm template")) if each}
    assert {"Secret", "PersistentVolumeClaim"} <= made.keys()
    settings = yaml.safe_load(made["ConfigMap"]["data"]["tokenway.yaml"])
    assert {"tenants_file", "state_dir", "model_alias"} <= settings.keys()
