"""Runs real agents through ten turns each, against a router and three scripted simulators.

Each runs twice: on the router's own routes, and in an RL session. There its episode must come out
as one trajectory, and one more for each change of its tools, with the ids that the worker saw.

The first run installs the agents in --folder, with npm and uv. After that, all is on loopback:
their tracing, analytics and update checks are off, and a proxy counts any request for another host.
Codex and Claude Code run the script's commands, which only print and write in a temporary folder.
"""

import argparse
import asyncio
import logging
import os
import subprocess
from contextlib import AsyncExitStack
from itertools import pairwise, product
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from lib.agent_check.agents import AGENTS, install
from tests.pipeline.dialects.chat.support import MARKERS, TEMPLATE
from tests.support.simulators import until
from tests.support.tiny_model import write_tiny_model
from tokenway.config import RouterConfig
from tokenway.server import open_router
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_worker.engines.simulator.engine import Simulator
from tokenway_worker.engines.simulator.settings import SimulatorSettings
from tokenway_worker.serving import serve
from tokenway_worker.settings import WorkerSettings

WORKERS = 3
LEAST_HIT = 0.95
WAYS = ("plain", "session")


class Play:
    """What the model is to say, and what it was asked."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.begin([])

    def begin(self, turns):
        self.turns, self.prompts, self.cached = turns, [], []

    def next_reply(self, prompt):
        self.prompts.append(prompt)
        is_over = len(self.prompts) > len(self.turns)
        text = "The script is over." if is_over else self.turns[len(self.prompts) - 1].says
        return self._ids(text)

    def faults(self):
        if len(self.prompts) != len(self.turns):
            yield f"it took {len(self.prompts)} turns in place of {len(self.turns)}"
        pairs = zip(self.turns, pairwise(map(self._text, self.prompts)), strict=False)
        for number, (turn, (before, after)) in enumerate(pairs, 1):
            if after.count(turn.hears) <= before.count(turn.hears):
                yield f"turn {number} did not bring {turn.hears!r}, but …{after[-400:]!r}"

    def rewrites(self):
        for number, (before, after) in enumerate(pairwise(map(self._text, self.prompts)), 2):
            if not after.startswith(before):
                yield f"the prompt of turn {number} does not begin with the one before it"

    def misrecorded(self, trajectories):
        roots = [one["root"] for one in trajectories]
        due = ["first", *("tools_changed" for turn in self.turns if turn.changes_tools)]
        if [root["reason"] for root in roots] != due:
            yield f"its trajectories began with {roots}, in place of {due}"
        recorded = []
        for one in trajectories:
            spans = [(turn["start"], turn["end"]) for turn in one["turns"]]
            sampled = {place for start, end in spans for place in range(start, end)}
            if one["loss_mask"] != [int(place in sampled) for place in range(len(one["tokens"]))]:
                yield "a loss mask is not 1 on exactly the turns"
            recorded += [one["tokens"][:end] for _, end in spans]
        end = self._ids("<|im_end|>")
        played = zip(self.prompts, self.turns, strict=False)
        if recorded != [[*prompt, *self._ids(turn.says), *end] for prompt, turn in played]:
            yield "the record's ids are not those that the worker saw and made"

    def hits(self):
        """For each later turn, the share of the prompt before it that the worker had cached."""
        return [
            min(1, cached / len(earlier))
            for turn, earlier, cached in zip(
                self.turns, self.prompts, self.cached[1:], strict=False
            )
            if not turn.changes_tools
        ]

    def _ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _text(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)


class ScriptedSimulator(Simulator):
    """An agent cannot put the simulator's controls in its requests."""

    def __init__(self, settings, play):
        super().__init__(settings, SimulatorSettings())
        self._play = play

    def admit(self, generation):
        job = generation.job
        job.custom_params["simulator"] = {"script": self._play.next_reply(job.prompt)}
        sequence = super().admit(generation)
        self._play.cached.append(len(job.prompt) - sequence.uncached_tokens())
        return sequence


async def run_agent(agent, url, folder, home):
    """Gives what went wrong."""
    faults = []

    async def refuse(reader, writer):
        faults.append(f"it asked for another host: {(await reader.readline()).decode().strip()}")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as proxy:
        address = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        variables = {"PATH": os.environ["PATH"], "HOME": str(home), "NO_PROXY": "127.0.0.1"}
        variables |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], address)
        ran = await asyncio.to_thread(
            subprocess.run,
            agent.command(folder, url, home),
            cwd=home,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )
    if ran.returncode or agent.answer not in ran.stdout:
        faults.append(
            f"it ended with status {ran.returncode}:\n{(ran.stdout + ran.stderr)[-2000:]}"
        )
    return faults


async def call(method, url):
    async with aiohttp.request(method, url, raise_for_status=True) as response:
        return await response.json()


async def check(arguments, scratch):
    template = arguments.chat_template.read_text() if arguments.chat_template else TEMPLATE
    model = write_tiny_model(scratch / "model", template=template, extra_special=MARKERS)
    play, failed = Play(Tokenizer.load(model)), False
    async with AsyncExitStack() as stack:
        urls, engines = [], []
        for _ in range(WORKERS):
            settings = WorkerSettings(model_path=str(model), port=0, context_length=200_000)
            engines.append(ScriptedSimulator(settings, play))
            urls.append((await stack.enter_async_context(serve(engines[-1], settings))).url)
        config = RouterConfig(port=0, prometheus_port=0, worker_urls=urls)
        router = await stack.enter_async_context(open_router(config))
        await until(lambda: all(member.worker.healthy for member in router.registry.members))
        print(f"{'agent':<24}{'way':<9}turns  last prompt  least cache hit  trajectories")
        for name, way in product(arguments.agent or AGENTS, arguments.way or WAYS):
            (home := scratch / f"{name}-{way}").mkdir()
            for engine in engines:
                await engine.flush_cache()
            play.begin(AGENTS[name].turns)
            url, count = f"{router.url}/v1", ""
            if way == "session":
                url = (await call("POST", f"{router.url}/sessions"))["base_url"]
            faults = await run_agent(AGENTS[name], url, arguments.folder, home)
            if way == "session":
                record = await call("GET", url.removesuffix("/v1") + "/trajectories")
                faults += play.misrecorded(record["trajectories"])
                count = len(record["trajectories"])
            faults += play.faults()
            faults += play.rewrites() if AGENTS[name].only_appends else ()
            hit, tokens = min(play.hits(), default=0), len(play.prompts[-1]) if play.prompts else 0
            if hit < LEAST_HIT:
                faults.append(f"a turn found less than {LEAST_HIT:.0%} of the one before it cached")
            figures = f"{len(play.prompts):>5}{tokens:>13,}{hit:>17.1%}{count:>14}"
            print(f"{name:<24}{way:<9}{figures}".rstrip(), flush=True)
            for fault in faults:
                print(f"  FAILED: {fault}")
            failed |= bool(faults)
    return int(failed)


def main():
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    default = Path(__file__).parents[3] / ".venv-agents"
    parser.add_argument("--folder", type=lambda name: Path(name).resolve(), default=default)
    parser.add_argument("--agent", action="append", choices=AGENTS, help="only this one")
    parser.add_argument("--way", action="append", choices=WAYS, help="only this one")
    parser.add_argument(
        "--chat-template", type=Path, help="one that writes calls as Qwen3 does, such as its own"
    )
    arguments = parser.parse_args()
    logging.getLogger("tokenway.api.warnings").setLevel(logging.ERROR)
    install(arguments.folder)
    with TemporaryDirectory() as scratch:
        return asyncio.run(check(arguments, Path(scratch)))
