"""The guide has the lines that `tokenway up` prints, and they lead the SDKs to the router."""

import asyncio
import os
import subprocess
import sys

from tests.support.docs import example
from tokenway.cli.up import agent_lines
from tokenway.fleet.hub import DEFAULT_MODEL


def test_the_guide_shows_what_up_prints():
    assert agent_lines("http://127.0.0.1:30000", DEFAULT_MODEL, has_key=False) == [
        example("agents.md", "export OPENAI"),
        example("agents.md", "export ANTHROPIC"),
        example("agents.md", "claude --model"),
        example("agents.md", "codex -m"),
    ]


async def test_both_sdks_find_the_router_and_its_key(start):
    cluster = await start(api_key="a key")
    exports = agent_lines(cluster.url, DEFAULT_MODEL, has_key=True)[:2]
    script = "\n".join([*exports, 'exec "$0" -c "$1"'])
    command = ["sh", "-c", script, sys.executable, example("agents.md", "import anthropic")]
    variables = {"PATH": os.environ["PATH"], "KEY": "a key"}
    ran = await asyncio.to_thread(subprocess.run, command, env=variables, capture_output=True)
    assert ran.returncode == 0, ran.stderr
    by_messages, by_responses = cluster.worker.requests
    assert by_messages.tokenized.input_ids == by_responses.tokenized.input_ids
    half = len(ran.stdout) // 2
    assert ran.stdout[:half] == ran.stdout[half:] != b"\n"
