"""Swaps an engine's weights inside the episodes of RL sessions, and scores their records afresh."""

import asyncio
from base64 import b64decode
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import msgspec

from lib.harness.processes import BenchmarkError
from lib.sglang_check.cases import MODEL_NAME
from lib.sglang_check.servers import Setup, Urls, Way, serving
from lib.sglang_check.tiny_experts import ROW_BYTES
from lib.sglang_check.updating import (
    FLAGS,
    ROWS_START,
    Rollout,
    Trainer,
    same_experts,
    write_weights,
)

_WAYS = ("http", "extended")
# The weights of each span, in an episode of four turns.
_CASES = {"sessions/between_turns": [*"aabb"], "sessions/retract": [*"aaabb"]}
_SHORT_TURN, _LONG_TURN, _EVENTS_BEFORE_THE_PAUSE = 24, 160, 20


async def check_episodes(
    session: aiohttp.ClientSession, setup: Setup, ways: Sequence[Way], pattern: str
) -> int | None:
    """Counts the cases that fail. None if the pattern names none."""
    if not (cases := [case for case in _CASES if fnmatchcase(case, pattern)]):
        return None
    with TemporaryDirectory() as scratch:
        weights, failures = write_weights(Path(scratch)), 0
        setup = replace(setup, model=weights["a"], has_experts=True)
        for way in (way for way in ways if way in _WAYS):
            async with serving(session, setup, way, FLAGS) as urls:
                trainer = Trainer(session, urls, way, weights)
                for case in cases:
                    seen, faults = await _run(case, session, urls, trainer)
                    failures += bool(faults)
                    print(f"{way}, {case}: {seen}", *faults, sep="\n  WRONG: ", flush=True)
    return failures


class _Agent:
    """It knows only text, and echoes each reply."""

    def __init__(self, session: aiohttp.ClientSession, base_url: str, *, streams: bool) -> None:
        self.name = "stream" if streams else "whole"
        self.under_way = asyncio.Event()
        self._session = session
        self._base_url = base_url
        self._streams = streams
        self._messages: list[dict[str, str]] = []

    async def turn(self, tokens: int, **fields: Any) -> None:
        self._messages.append({"role": "user", "content": f"Go on, {self.name}."})
        body = {"model": MODEL_NAME, "messages": self._messages, "max_tokens": tokens, **fields}
        url = self._base_url + "/chat/completions"
        async with self._session.post(url, json={**body, "stream": self._streams}) as response:
            if not response.ok:
                raise BenchmarkError(f"a turn gave {response.status}: {await response.text()}")
            if self._streams:
                text = await self._read_stream(response)
            else:
                text = (await response.json())["choices"][0]["message"]["content"]
        self._messages.append({"role": "assistant", "content": text})

    async def _read_stream(self, response: aiohttp.ClientResponse) -> str:
        pieces = []
        async for line in response.content:
            if line.startswith(b"data: {"):
                if "error" in (event := msgspec.json.decode(line[6:])):
                    raise BenchmarkError(f"a stream failed: {event}")
                pieces += [choice["delta"].get("content") or "" for choice in event["choices"]]
                if len(pieces) >= _EVENTS_BEFORE_THE_PAUSE:
                    self.under_way.set()
        return "".join(pieces)

    async def trajectories(self) -> Any:
        url = self._base_url.removesuffix("/v1") + "/trajectories"
        async with self._session.get(url) as response:
            if not response.ok:
                raise BenchmarkError(f"the record gave {response.status}: {await response.text()}")
            return (await response.json())["trajectories"]


async def _run(
    case: str, session: aiohttp.ClientSession, urls: Urls, trainer: Trainer
) -> tuple[str, list[str]]:
    """What was seen, and what is wrong with it."""
    await trainer._load(urls.router, "a")
    await trainer._call(urls.router, "/continue_generation")
    sampling = {"temperature": 1.0, "ignore_eos": True}
    options = {"return_routed_experts": True, "sampling_params": sampling}
    agents = []
    for streams in False, True:
        created = await trainer._call(urls.router, "/sessions", **options)
        agents.append(_Agent(session, created["base_url"], streams=streams))

    def turns(tokens: int, **fields: Any) -> "asyncio.Future[Any]":
        return asyncio.gather(*(agent.turn(tokens, **fields) for agent in agents))

    async def swap() -> None:
        await trainer._call(urls.router, "/pause_generation", mode="retract")
        await trainer._load(urls.router, "b")
        await trainer._call(urls.router, "/continue_generation", weight_version="b")

    await turns(_SHORT_TURN)
    await turns(_LONG_TURN, stop="y")  # The engine runs on past it, and the record must not.
    if case == "sessions/retract":
        agents[-1].under_way.clear()
        running = turns(_LONG_TURN)
        under_way = asyncio.create_task(agents[-1].under_way.wait())
        await asyncio.wait([running, under_way], return_when=asyncio.FIRST_COMPLETED)
        await swap()
        await running
    else:
        await swap()
        await turns(_SHORT_TURN)
    await turns(_SHORT_TURN)

    records, faults = {}, []
    for agent in agents:
        records[agent.name], *others = await agent.trajectories()
        faults += [f"{agent.name}: a new root, {other['root']}" for other in others]
        faults += [f"{agent.name}: {fault}" for fault in _misfits(records[agent.name], case)]
    if faults:
        return "not scored", faults
    rollouts = [_as_rollout(name, record) for name, record in records.items()]
    worst, faults = await trainer._score(rollouts, "ba", compares_rows=True)
    faults += await _wrong_prompt_rows(records, urls, trainer)
    sizes = " and ".join(f"{sum(r['loss_mask'])} of {len(r['tokens'])}" for r in records.values())
    return f"{sizes} tokens sampled; logprobs within {worst:.1g}", faults


def _misfits(record: Any, case: str) -> list[str]:
    spans, count, faults = record["weight_versions"], len(record["tokens"]), []
    if [span["version"] for span in spans] != _CASES[case]:
        faults.append(f"its spans are {spans}")
    labelled = {place for span in spans for place in range(span["start"], span["end"])}
    if record["loss_mask"] != [int(place in labelled) for place in range(count)]:
        faults.append("its mask is not what its spans cover")
    reasons = [turn["finish_reason"] for turn in record["turns"]]
    if reasons != ["length", "stop", "length", "length"]:
        faults.append(f"its turns ended with {reasons}")
    if (rows := len(b64decode(record["routed_experts"])) / ROW_BYTES) != count - 1:
        faults.append(f"{rows} rows for {count} tokens")
    return faults


def _as_rollout(name: str, record: Any) -> Rollout:
    first, tokens = record["turns"][0]["start"], record["tokens"]
    spans = record["weight_versions"]
    return Rollout(
        name,
        prompt=tokens[:first],
        ids=tokens[first:],
        logprobs=record["logprobs"][first:],
        rows=b64decode(record["routed_experts"])[ROWS_START * ROW_BYTES :],
        spans=[(span["version"], span["start"] - first, span["end"] - first) for span in spans],
    )


async def _wrong_prompt_rows(records: dict[str, Any], urls: Urls, trainer: Trainer) -> list[str]:
    """The rows of the first prompt and of each bridge are by the weights of the span after it."""
    faults = []
    for version in "ab":
        await trainer._load(urls.engine, version)
        for name, record in records.items():
            body = {"input_ids": record["tokens"], "sampling_params": {"max_new_tokens": 1}}
            reply = await trainer._call(
                urls.engine, "/generate", **body, return_routed_experts=True
            )
            ours, theirs = (
                b64decode(one["routed_experts"]) for one in (record, reply["meta_info"])
            )
            start = 0
            for span in record["weight_versions"]:
                rows = slice(start * ROW_BYTES, (span["start"] - 1) * ROW_BYTES)
                is_due = span["version"] == version and ours[rows]
                if is_due and not same_experts(ours[rows], theirs[rows]):
                    faults.append(f"{name}: {version} chooses other experts from token {start}")
                start = span["end"] - 1
    return faults
