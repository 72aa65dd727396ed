import json
import os
import re
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from tests.support.processes import TOKENWAY, free_port, tokenway, wait_until_ready
from tokenway.cli import main
from tokenway.config.options import ConfigError
from tokenway.launch_router import RouterArgs, launch_router

DOC = (Path(__file__).parents[3] / "docs/configuration.md").read_text()


def test_a_router_and_a_worker_start_from_files_and_variables(tiny_model, tmp_path):
    port, worker_port = free_port(), free_port()
    (tmp_path / "w.yaml").write_text(f"engine: sim\nmodel_path: {tiny_model}\n")
    (tmp_path / "r.yaml").write_text(f"worker_urls: grpc://127.0.0.1:{worker_port}\nport: 1\n")
    env = os.environ | {
        "TOKENWAY_PORT": str(port),
        "TOKENWAY_API_KEY": "front",
        "TOKENWAY_WORKER_PORT": str(worker_port),
        "TOKENWAY_WORKER_API_KEY": "back",
    }
    with (
        tokenway("worker", "--config", "w.yaml", env=env),
        tokenway("serve", "--config", "r.yaml", "--prometheus-port", 0, env=env) as router,
    ):
        url = f"http://127.0.0.1:{port}"
        wait_until_ready(url, router)
        body = b'{"text": "Hi", "sampling_params": {"max_new_tokens": 3}}'
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(url + "/generate", body)
        request = urllib.request.Request(url + "/generate", body, {"X-Api-Key": "front"})
        with urllib.request.urlopen(request) as response:
            assert len(json.load(response)["output_ids"]) == 3


def test_the_documented_mistake_gets_the_documented_message(tmp_path, capsys):
    example, *_, message = re.findall(r"```\w+\n(.*?)```", DOC, re.DOTALL)
    (tmp_path / "tokenway.yaml").write_text(example.replace("policy", "polcy"))
    assert main(["serve", "--config", "tokenway.yaml"]) == 2
    assert capsys.readouterr().err == message


@pytest.mark.parametrize(
    "command", [[*TOKENWAY, "serve"], [sys.executable, "-m", "tokenway.launch_router"]]
)
def test_a_later_check_says_where_the_value_came_from(tmp_path, command):
    (tmp_path / "t.yaml").write_text("port: 0\npolicy: round-robin\n")
    result = subprocess.run([*command, "--config", "t.yaml"], capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.endswith("did you mean round_robin? [set by policy (t.yaml, line 2)]\n")


def test_launch_router_fills_in_what_the_trainer_left_alone(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr("tokenway.server.run_router", lambda config, _: started.append(config))
    (tmp_path / "t.yaml").write_text("port: 1\nqueue_size: 1\nmax_tree_size: 1\n")
    monkeypatch.setenv("TOKENWAY_PORT", "2")
    monkeypatch.setenv("TOKENWAY_QUEUE_SIZE", "2")
    launch_router(RouterArgs(config="t.yaml", port=3))
    assert [(c.port, c.queue_size, c.max_tree_size) for c in started] == [(3, 2, 1)]
    with pytest.raises(ConfigError, match=r"nowhere\.yaml"):
        launch_router(RouterArgs(config="nowhere.yaml"))


@pytest.mark.parametrize("command", ["serve", "up"])
def test_help_is_grouped_and_survives_a_wrong_environment(command, capsys, monkeypatch):
    monkeypatch.setenv("TOKENWAY_PORT", "wrong")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert text.startswith(f"usage: tokenway {command} [FLAG ...]\n")
    assert re.search(r"\nRetries:\n  --retry-max-retries", text)
