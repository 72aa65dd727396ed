"""Swaps an engine's weights under running rollouts, and scores each span afresh with its own.

The model is a tiny mixture of experts, in three sets of weights. `a` and `b` have nothing in
common. `a-head` differs from `a` only after the last attention, so a KV cache serves both: that is
the one swap after which a request that was paused in place can be scored exactly.
"""

import asyncio
import shutil
from base64 import b64decode
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import grpc
import msgspec
import numpy as np
from safetensors.numpy import load_file, save_file

from lib.harness.processes import BenchmarkError
from lib.sglang_check.servers import ADMIN_KEY, Setup, Urls, Way, routing, serving
from lib.sglang_check.tiny_experts import ROW_BYTES, write_tiny_experts
from tokenway.v1 import inference_pb2 as pb
from tokenway.v1.inference_pb2_grpc import InferenceStub

_WAYS = ("http", "tokens", "extended")
_PAUSES = {
    "engine": ("abort", "retract", "in_place"),
    "router": ("abort", "retract", "wait", "in_place"),
}
_SWAPS = [f"weights/{place}/{mode}" for place, modes in _PAUSES.items() for mode in modes]
_CASES = [*_SWAPS, "weights/lost_abort", "weights/retracted_abort"]
_TOKENS, _TOKENS_BEFORE_THE_PAUSE, ROWS_START = 100, 20, 2
_TOLERANCE = 0.001
FLAGS = (f"--admin-api-key={ADMIN_KEY}",)  # SGLang 1.0 loads no weights without one.
_ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
_AFTER_THE_LAST_ATTENTION = ("lm_head", "model.layers.2.block_sparse_moe")


async def check_updates(
    session: aiohttp.ClientSession, setup: Setup, ways: Sequence[Way], pattern: str
) -> int | None:
    """Counts the cases that fail. None if the pattern names none."""
    ways = [way for way in ways if way in _WAYS]
    cases = [case for case in _CASES if fnmatchcase(case, pattern)]
    if not (ways and cases):
        return None
    with TemporaryDirectory() as scratch:
        weights, failures = write_weights(Path(scratch)), 0
        setup = replace(setup, model=weights["a"], has_experts=True)
        # One engine serves every way, since the worker runs SGLang's own HTTP server too.
        async with serving(session, setup, "extended", FLAGS) as extended:
            workers, engines = ["--worker-urls", extended.engine], [extended.engine]
            for way in ways:
                over_http = routing(session, way, workers, engines)
                async with nullcontext(extended) if way == "extended" else over_http as urls:
                    trainer = Trainer(session, urls, way, weights)
                    for case in cases:
                        seen, faults = await trainer.run(case)
                        failures += bool(faults)
                        print(f"{way}, {case}: {seen}", *faults, sep="\n  WRONG: ", flush=True)
    return failures


def write_weights(scratch: Path) -> dict[str, Path]:
    folders = {name: scratch / f"weights-{name}" for name in ("a", "b", "a-head")}
    for seed, name in enumerate("ab"):
        folders[name].mkdir()
        write_tiny_experts(folders[name], seed)
    shutil.copytree(folders["a"], folders["a-head"])
    a, b = (load_file(folders[name] / "model.safetensors") for name in "ab")
    mixed = {name: (b if name.startswith(_AFTER_THE_LAST_ATTENTION) else a)[name] for name in a}
    save_file(mixed, folders["a-head"] / "model.safetensors", metadata={"format": "pt"})
    return folders


@dataclass
class Rollout:
    door: str
    prompt: list[int]
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    rows: bytes = b""
    spans: list[tuple[str, int, int]] = field(default_factory=list)
    replies: int = 0

    def request(self) -> dict[str, Any]:
        sampling = {"max_new_tokens": _TOKENS - len(self.ids), "ignore_eos": True}
        return {
            "input_ids": self.prompt + self.ids,
            "sampling_params": {**sampling, "temperature": 1.0},
            "return_logprob": True,
            "return_routed_experts": True,
            "routed_experts_start_len": ROWS_START + len(self.rows) // ROW_BYTES,
        }

    def add(self, ids: list[int], logprobs: list[float], rows: bytes, spans: list[Any]) -> None:
        done = len(self.ids)
        self.spans += [(name, done + start, done + end) for name, start, end in spans if end]
        self.ids += ids
        self.logprobs += logprobs
        self.rows += rows
        self.replies += 1


class Trainer:
    def __init__(
        self, session: aiohttp.ClientSession, urls: Urls, way: Way, weights: dict[str, Path]
    ) -> None:
        self._session = session
        self._urls = urls
        self._way = way
        self._weights = weights
        self._prompts = count(100, 10)
        self._under_way = asyncio.Event()

    async def run(self, case: str) -> tuple[str, list[str]]:
        """What was seen, and what is wrong with it."""
        await self._load(self._urls.router, "a")
        await self._call(self._urls.router, "/continue_generation")
        self._under_way.clear()
        if case in _SWAPS:
            return await self._swap(*case.split("/")[1:])
        return await (self._lost_abort if case.endswith("lost_abort") else self._retracted_abort)()

    async def _swap(self, place: str, mode: str) -> tuple[str, list[str]]:
        router, engine = self._urls.router, self._urls.engine
        new = "a-head" if mode == "in_place" else "b"
        rollouts = [self._rollout(door) for door in ("whole", "grpc door", "stream")]
        running = await self._start(rollouts)
        # Only an engine that is paused itself loads weights while it has requests.
        paused = [router] * (place == "router") + [engine] * (place == "engine" or new != "b")
        answers = [await self._call(url, "/pause_generation", mode=mode) for url in paused]
        await self._load(paused[0], new, flush_cache=mode != "in_place")
        for url in reversed(paused):
            required = {"weight_version": new} if url == router else {}
            await self._call(url, "/continue_generation", **required)
        await running

        is_relayed = self._way == "http"
        is_aborted = mode == "abort" or (is_relayed and (place, mode) == ("router", "retract"))
        faults = []
        if (place, mode) == ("router", "retract"):
            counts = answers[0]["aborted"], answers[0]["retracted"]
            if counts != ((3, 0) if is_relayed else (0, 3)):
                faults.append(f"the pause answered {answers[0]}")
        for rollout in rollouts:
            versions = [version for version, _, _ in rollout.spans]
            rows = len(rollout.prompt) + _TOKENS - 1 - ROWS_START
            if versions != (["a"] if mode == "wait" else ["a", new]):
                faults.append(f"{rollout.door}: its spans are {rollout.spans}")
            if sum(end - start for _, start, end in rollout.spans) != _TOKENS:
                faults.append(f"{rollout.door}: {rollout.spans} do not cover {_TOKENS} tokens")
            if rollout.replies != 1 + is_aborted:
                faults.append(f"{rollout.door}: it took {rollout.replies} replies")
            if len(rollout.rows) != rows * ROW_BYTES:
                faults.append(f"{rollout.door}: {len(rollout.rows) / ROW_BYTES} rows, not {rows}")
        # An engine that retracts by itself chooses all the experts anew, with the new weights.
        keeps_rows = (place, mode) != ("engine", "retract")
        worst, wrong = await self._score(rollouts, (new, "a"), compares_rows=keeps_rows)
        cuts = ", ".join(str(rollout.spans[0][2]) for rollout in rollouts)
        return f"first spans of {cuts} tokens; logprobs within {worst:.1g}", faults + wrong

    async def _score(
        self, rollouts: list[Rollout], versions: Sequence[str], *, compares_rows: bool
    ) -> tuple[float, list[str]]:
        worst, faults = 0.0, []
        for version in versions:
            await self._load(self._urls.engine, version)
            for rollout in rollouts:
                for _, start, end in (span for span in rollout.spans if span[0] == version):
                    first = len(rollout.prompt) + start - 1  # whose row made the span's first token
                    reply = await self._call(
                        self._urls.engine,
                        "/generate",
                        input_ids=rollout.prompt + rollout.ids[:end],
                        sampling_params={"max_new_tokens": 1},
                        return_logprob=True,
                        logprob_start_len=first,
                        return_routed_experts=True,
                    )
                    meta, name = reply["meta_info"], f"{rollout.door}, {version} from {start}"
                    afresh = [entry[0] for entry in meta["input_token_logprobs"][1:]]
                    error = np.abs(np.subtract(afresh, rollout.logprobs[start:end])).max()
                    worst = max(worst, error)
                    if error > _TOLERANCE:
                        faults.append(f"{name}: a logprob is off by {error:.2g}")
                    rows, size = b64decode(meta["routed_experts"]), (end - start) * ROW_BYTES
                    theirs = rows[first * ROW_BYTES :][:size]
                    ours = rollout.rows[(first - ROWS_START) * ROW_BYTES :][:size]
                    if compares_rows and not same_experts(ours, theirs):
                        faults.append(f"{name}: these weights choose other experts")
        return worst, faults

    async def _lost_abort(self) -> tuple[str, list[str]]:
        """An abort for a request that arrived while the engine was paused."""
        router, engine = self._urls.router, self._urls.engine
        await self._call(engine, "/pause_generation", mode="abort")
        body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 2000, "ignore_eos": True}}
        asking = asyncio.create_task(self._call(router, "/generate", rid="late", **body))
        await asyncio.sleep(1)
        async with self._session.post(router + "/abort_request", json={"abort_all": True}) as reply:
            answer = await reply.json()
        named = [failure.get("requests") for failure in answer.get("failed", ())]
        faults = []
        if (reply.status, answer["aborted"], named) not in [(200, 1, []), (504, 0, [["late"]])]:
            faults.append(f"the abort answered {reply.status} {answer}")
        await asking
        await self._call(engine, "/continue_generation")
        await asyncio.sleep(2)
        async with self._session.post(engine + "/flush_cache", headers=_ADMIN) as flush:
            if not flush.ok:
                faults.append("the engine runs it all the same")
        return "confirmed" if reply.ok else "named, and stopped once the engine went on", faults

    async def _retracted_abort(self) -> tuple[str, list[str]]:
        """An abort of a whole reply that the engine has retracted."""
        router, engine = self._urls.router, self._urls.engine
        body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 500, "ignore_eos": True}}
        whole = asyncio.create_task(self._call(router, "/generate", rid="whole", **body))
        await asyncio.sleep(0.05)
        witness = self._rollout("stream")
        running = await self._start([witness])
        await self._call(engine, "/pause_generation", mode="retract")
        await self._call(router, "/abort_request", rid="whole")
        reply = await whole
        made = len(reply["output_ids"])
        await self._call(engine, "/continue_generation")
        await running
        if reply["meta_info"]["finish_reason"]["type"] != "abort":
            return f"{made} tokens", ["it ran to its end"]
        # Over HTTP, the engine itself keeps only the tokens that it has sent.
        is_short = self._way == "extended" and made < _TOKENS_BEFORE_THE_PAUSE
        return f"{made} tokens", ["it lacks tokens that the engine had made"] * is_short

    def _rollout(self, door: str) -> Rollout:
        first = next(self._prompts)
        return Rollout(door, list(range(first, first + 8)))

    async def _start(self, rollouts: list[Rollout]) -> "asyncio.Future[Any]":
        """Returns when the one that streams has some tokens."""
        running = asyncio.gather(*map(self._roll, rollouts))
        under_way = asyncio.create_task(self._under_way.wait())
        await asyncio.wait([running, under_way], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            raise BenchmarkError(f"the rollouts ended before the pause: {running.result()}")
        return running

    async def _roll(self, rollout: Rollout) -> None:
        """Goes on after each abort."""
        while len(rollout.ids) < _TOKENS:
            if rollout.door == "grpc door":
                await self._ask_door(rollout)
                continue
            if rollout.door == "stream":
                reply = await self._last_event(rollout.request())
            else:
                reply = await self._call(self._urls.router, "/generate", **rollout.request())
            meta = reply["meta_info"]
            logprobs = [entry[0] for entry in meta.get("output_token_logprobs", ())]
            spans = [(s["version"], s["start"], s["end"]) for s in meta.get("weight_versions", ())]
            rows = b64decode(meta.get("routed_experts") or "")
            rollout.add(reply["output_ids"], logprobs, rows, spans)

    async def _last_event(self, body: dict[str, Any]) -> Any:
        url, event = self._urls.router + "/generate", None
        async with self._session.post(url, json={**body, "stream": True}) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = msgspec.json.decode(line[6:])
                    if "error" in event:
                        raise BenchmarkError(f"a stream failed: {event}")
                    if len(event["output_ids"]) >= _TOKENS_BEFORE_THE_PAUSE:
                        self._under_way.set()
        return event

    async def _ask_door(self, rollout: Rollout) -> None:
        assert self._urls.door is not None
        async with grpc.aio.insecure_channel(self._urls.door) as channel:
            reply = await InferenceStub(channel).Generate(pb.GenerateRequest(**rollout.request()))
        [choice] = reply.choices
        spans = [(span.version, span.start, span.end) for span in choice.weight_versions]
        logprobs = choice.output_logprobs.values[:]
        rollout.add(choice.output_ids[:], logprobs, choice.routed_experts.data, spans)

    async def _load(self, url: str, version: str, **fields: Any) -> None:
        folder = str(self._weights[version])
        path = "/update_weights_from_disk"
        for tries_left in 2, 1, 0:
            try:
                await self._call(url, path, model_path=folder, weight_version=version, **fields)
                return
            except BenchmarkError as error:
                # A health probe runs a token, and the engine does not flush its cache meanwhile.
                if not tries_left or "not flushed" not in str(error):
                    raise
                await asyncio.sleep(0.5)

    async def _call(self, url: str, path: str, **body: Any) -> Any:
        async with self._session.post(url + path, json=body, headers=_ADMIN) as response:
            if not response.ok:
                raise BenchmarkError(f"{path} gave {response.status}: {await response.text()}")
            return await response.json()


def same_experts(ours: bytes, theirs: bytes) -> bool:
    """Rounding can decide a close choice either way, so one in a hundred may differ."""
    if len(ours) != len(theirs):
        return False
    one, other = (np.sort(np.frombuffer(rows, "<i4").reshape(-1, 2)) for rows in (ours, theirs))
    return bool((one != other).any(axis=1).mean() <= 0.01)
