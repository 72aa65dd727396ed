"""RL sessions: what a turn costs beside Miles's session server and SMG, and what open ones hold."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import msgspec
import numpy as np
import psutil
from safetensors.numpy import load

from lib.benchmark.launching import SETTLE_SECONDS
from lib.benchmark.load import share_out
from lib.benchmark.measure import Setup, noting_failure
from lib.benchmark.results import MILES, OpenSessions, Row, SessionResults, SessionTurns
from lib.benchmark.traffic import Prompts
from lib.harness import usage
from lib.harness.processes import LOOPBACK, BenchmarkError, Process
from lib.harness.servers import (
    HTTP_WORKER,
    MODEL_NAME,
    TOKENWAY,
    Router,
    start_router,
    start_simulator,
)
from lib.miles_check.setup import Miles, write_model
from tokenway_pipeline.model.tokenizer import Tokenizer

TURNS, OPEN = "session-turns", "session-memory"
MILES_SESSIONS = 8
_CLIENTS = 64
_REPLY_SHARE = 0.1  # of a turn's new tokens, on average
_EXPERTS = "--num-layers", "48", "--experts-per-token", "8", "--num-experts", "128"


@dataclass(frozen=True, slots=True)
class _Shape:
    sessions: int
    turns: int
    turn_tokens: int

    def scaled(self, scale: float) -> "_Shape":
        sessions, turns = round(self.sessions * scale), round(self.turns * scale)
        return _Shape(max(1, sessions), max(2, turns), self.turn_tokens)

    @property
    def simulator_flags(self) -> list[str]:
        # Its replies end with EOS, since Miles ends a sample at a reply that is cut off.
        reply = round(self.turn_tokens * _REPLY_SHARE)
        room = "--context-length", "262144", "--max-total-tokens", "8000000"
        return [*room, "--mean-reply-tokens", str(reply)]

    def write(self, prompts: Prompts, tokenizer: Tokenizer) -> list[list[str]]:
        """Each session's user messages."""
        probe = prompts.text(50_000)
        per_token = len(probe) / len(tokenizer.encode(probe, add_special_tokens=False))
        size = round(self.turn_tokens * (1 - _REPLY_SHARE) * per_token)
        return [[prompts.text(size) for _ in range(self.turns)] for _ in range(self.sessions)]


_LONG, _MANY = _Shape(64, 50, 2000), _Shape(1000, 2, 1000)


@dataclass(frozen=True, slots=True)
class _Episode:
    path: str
    lengths: list[int]
    """After each turn, in tokens."""


async def _post(http: aiohttp.ClientSession, path: str, body: object) -> bytes:
    data, headers = msgspec.json.encode(body), {"Content-Type": "application/json"}
    async with http.post(path, data=data, headers=headers) as response:
        if response.status != 200:
            raise BenchmarkError(f"refused with {response.status}: {(await response.text())[:300]}")
        return await response.read()


async def _play(
    http: aiohttp.ClientSession, chats: Sequence[list[str]], **options: object
) -> list[_Episode]:
    """The sessions stay open."""
    played = {}

    async def play_one(number: int) -> None:
        session_id = msgspec.json.decode(await _post(http, "/sessions", options))["session_id"]
        episode = played[number] = _Episode(f"/sessions/{session_id}", [])
        messages: list[object] = []
        for text in chats[number]:
            messages.append({"role": "user", "content": text})
            body = {"model": MODEL_NAME, "messages": messages, "max_tokens": 8192}
            answer = await _post(http, f"{episode.path}/v1/chat/completions", body)
            reply = msgspec.json.decode(answer)
            messages.append(reply["choices"][0]["message"])
            episode.lengths.append(reply["usage"]["total_tokens"])

    await share_out(range(len(chats)), _CLIENTS, play_one)
    await asyncio.sleep(SETTLE_SECONDS)
    return [played[number] for number in range(len(chats))]


async def _collect(http: aiohttp.ClientSession, episode: _Episode) -> dict[str, np.ndarray]:
    tensors = load(await _post(http, f"{episode.path}/samples", {}))
    del tensors["_samples_meta"]
    if "tokens.1" in tensors or len(tensors["tokens.0"]) != episode.lengths[-1]:
        raise BenchmarkError("a session did not come out as one whole sample")
    return tensors


async def _time_turns(
    url: str, pids: Sequence[int], warm_up: list[str], chats: Sequence[list[str]]
) -> tuple[SessionTurns, list[_Episode], dict[str, np.ndarray]]:
    async with aiohttp.ClientSession(url) as http:
        await _play(http, [warm_up])
        before = list(map(usage.cpu_seconds, pids))
        episodes = await _play(http, chats)
        after = list(map(usage.cpu_seconds, pids))
        peak = sum(map(usage.peak_resident_bytes, pids))
        sample = await _collect(http, episodes[0])
    turns = sum(len(episode.lengths) for episode in episodes)
    figures = SessionTurns(
        sessions=len(episodes),
        tokens=float(np.mean([episode.lengths[-1] for episode in episodes])),
        cpu_per_turn=[(end - start) / turns for start, end in zip(before, after, strict=True)],
        peak_bytes=peak,
    )
    return figures, episodes, sample


@asynccontextmanager
async def _start_miles(
    miles: Miles, smg: Router, model: Path, worker: str
) -> AsyncIterator[tuple[str, list[int]]]:
    """Its URL, and the processes of its session server and of SMG."""
    # Miles names each session in a routing key, which this policy reads.
    flags = ["--worker-urls", worker, "--policy", "consistent_hashing"]
    async with start_router(smg, model, flags) as router:
        with Process("Miles", miles.command("serve", model, router.url)) as server:
            ports: list[int] = []

            # It picks its own port: one picked for it could be taken during its slow start.
            async def is_listening() -> bool:
                sockets = psutil.Process(server.pid).net_connections("tcp")
                ports.extend(one.laddr.port for one in sockets if one.status == psutil.CONN_LISTEN)
                return bool(ports)

            await server.wait_until(is_listening, 180)
            yield f"http://{LOOPBACK}:{ports[0]}", [server.pid, router.process.pid]


async def measure_turns(
    setup: Setup, miles: Miles | None, miles_sessions: int, results: SessionResults
) -> None:
    shape, started = _LONG.scaled(setup.scale), time.perf_counter()
    row = Row(TURNS, f"sessions of {shape.turns} turns", "request", 0.33, workers=1)
    results.turns_row = row
    async with noting_failure(row, TOKENWAY), AsyncExitStack() as stack:
        model = setup.model
        if miles:
            scratch = Path(stack.enter_context(TemporaryDirectory()))
            model = write_model(scratch / "model", model, miles.template)
        prompts, tokenizer = setup.prompts.anew(), Tokenizer.load(model)
        chats = shape.write(prompts, tokenizer)
        [warm_up] = _Shape(1, 3, shape.turn_tokens).write(prompts, tokenizer)
        starting = start_simulator(model, [*HTTP_WORKER, *shape.simulator_flags])
        worker = (await stack.enter_async_context(starting)).url
        async with start_router(setup.routers[0], model, ["--worker-urls", worker]) as router:
            pids = [router.process.pid]
            results.turns[TOKENWAY], ours, sample = await _time_turns(
                router.url, pids, warm_up, chats
            )
        if miles:
            async with (
                noting_failure(row, MILES),
                _start_miles(miles, setup.routers[1], model, worker) as (url, pids),
            ):
                figures, theirs, expected = await _time_turns(
                    url, pids, warm_up, chats[:miles_sessions]
                )
                if any(a.lengths != b.lengths for a, b in zip(ours, theirs, strict=False)):
                    raise BenchmarkError("its turns have other lengths than Tokenway's")
                for name, values in expected.items():
                    if not np.array_equal(values, sample[name]):
                        raise BenchmarkError(f"its sample differs from Tokenway's in {name}")
                results.turns[MILES] = figures
    print(f"{TURNS} took {time.perf_counter() - started:.0f} s", file=sys.stderr)


async def measure_open(setup: Setup, results: SessionResults) -> None:
    shape, started = _MANY.scaled(setup.scale), time.perf_counter()
    title = f"{shape.sessions:,} open sessions of {shape.turns} turns"
    row = results.open_row = Row(OPEN, title, "request", None, workers=1)
    async with (
        noting_failure(row, TOKENWAY),
        start_simulator(setup.model, [*shape.simulator_flags, *_EXPERTS]) as simulator,
    ):
        chats = shape.write(setup.prompts.anew(), Tokenizer.load(setup.model))
        for has_rows in False, True:
            results.open.append(await _hold_open(setup, simulator.url, chats, has_rows))
    print(f"{OPEN} took {time.perf_counter() - started:.0f} s", file=sys.stderr)


async def _hold_open(
    setup: Setup, worker: str, chats: Sequence[list[str]], has_rows: bool
) -> OpenSessions:
    with TemporaryDirectory() as folder:
        flags = ["--worker-urls", worker, "--state-dir", folder, "--store-max-mb", "10000"]
        async with (
            start_router(setup.routers[0], setup.model, flags) as router,
            aiohttp.ClientSession(router.url) as http,
        ):
            pid = router.process.pid
            await _play(http, [["Hello", "Hello"]], return_routed_experts=has_rows)
            base = usage.resident_bytes(pid)
            episodes = await _play(http, chats, return_routed_experts=has_rows)
            figures = OpenSessions(
                has_rows=has_rows,
                tokens=sum(episode.lengths[-1] for episode in episodes),
                base_bytes=base,
                resident_bytes=usage.resident_bytes(pid),
                peak_bytes=usage.peak_resident_bytes(pid),
                store_bytes=sum(file.stat().st_size for file in Path(folder).iterdir()),
            )
            # A full store would have dropped the oldest.
            if ("rollout_routed_experts.0" in await _collect(http, episodes[0])) != has_rows:
                raise BenchmarkError("a sample's expert rows are not as its session asked")
            return figures
