"""Relays very large replies from one HTTP worker, while another feeds small streams."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

from benchmark import usage
from benchmark.errors import BenchmarkError
from benchmark.exchange import Ask, Content, Recording, check_complete, check_same
from benchmark.measure import Setup, try_both
from benchmark.prompts import Prompts
from benchmark.results import LargeRound, LargeTrial
from benchmark.servers import HTTP_WORKER, Router, start_router, start_simulator
from benchmark.side_streams import SideStreams
from benchmark.through_router import RouterTarget
from tokenway_pipeline.tokenizer import Tokenizer

LARGE_REPLY = "large-reply"

_REPLIES = 3
_STREAMS = 16
_DEADLINE_SECONDS = 60
# Each worker's weight version is its name, which shows where a request went.
_BULKY, _STREAMING = "bulky-worker", "streaming-worker"
# With DeepSeek-V3's shape, the experts of 32,000 positions come to 80 MB of base64.
_BULKY_FLAGS = (
    *(*HTTP_WORKER, "--weight-version", _BULKY, "--context-length", "40000"),
    *("--num-layers", "58", "--num-experts", "256", "--experts-per-token", "8"),
)
_STREAMING_FLAGS = (
    *(*HTTP_WORKER, "--weight-version", _STREAMING, "--context-length", "40000"),
    *("--decode-step-seconds", "0.01"),
)


async def measure_large_reply(setup: Setup) -> list[LargeRound]:
    prompts = Prompts(Tokenizer.load(setup.model))
    large = Ask(prompts.ids(32_000), 320, logprobs=True, routed_experts=True)
    small = Ask(prompts.text(200), 30_000, stream=True)
    async with (
        start_simulator(setup.model, _BULKY_FLAGS) as bulky,
        start_simulator(setup.model, _STREAMING_FLAGS) as streaming,
        aclosing(RouterTarget(bulky.url)) as to_bulky,
        aclosing(RouterTarget(streaming.url)) as to_streaming,
    ):

        async def direct(worker: str) -> RouterTarget:
            return to_bulky if worker == _BULKY else to_streaming

        flags = ["--worker-urls", bulky.url, streaming.url, "--policy", "round_robin"]
        rounds = []
        for number in range(setup.rounds):
            replies, direct_gap = await _relay(direct, large, small)
            expected = to_bulky.decode(large, replies[0]).content
            check_complete(large, expected)
            trial = partial(_try_router, setup, flags, large, small, expected)
            trials = await try_both(setup, LARGE_REPLY, number, trial)
            rounds.append(LargeRound(len(replies[0].body), direct_gap, *trials))
    return rounds


async def _try_router(
    setup: Setup, flags: list[str], large: Ask, small: Ask, expected: Content, router: Router
) -> LargeTrial:
    async with (
        start_router(router, setup.model, flags) as server,
        aclosing(RouterTarget(server.url)) as target,
    ):
        pid, held_bytes = server.process.pid, 0

        def note_memory() -> None:
            nonlocal held_bytes
            usage.reset_peak(pid)
            held_bytes = usage.resident_bytes(pid)

        replies, gap = await _relay(partial(_await_turn, target), large, small, note_memory)
        for reply in replies:
            check_same(target.decode(large, reply).content, expected)
        return LargeTrial(usage.peak_resident_bytes(pid) - held_bytes, gap)


async def _relay(
    reach: Callable[[str], Awaitable[RouterTarget]],
    large: Ask,
    small: Ask,
    before_large: Callable[[], None] = lambda: None,
) -> tuple[list[Recording], float]:
    """The large replies, fetched one at a time, and the small streams' longest gap meanwhile."""
    try:
        async with asyncio.timeout(_DEADLINE_SECONDS), aclosing(SideStreams()) as streams:
            for _ in range(_STREAMS):
                await streams.open(await reach(_STREAMING), small)
            request = (await reach(_BULKY)).encode(large)
            before_large()
            streams.start_watching()
            replies = [await (await reach(_BULKY)).send(large, request) for _ in range(_REPLIES)]
            return replies, streams.longest_gap()
    except TimeoutError:
        raise BenchmarkError(f"not done after {_DEADLINE_SECONDS} s") from None


async def _await_turn(router: RouterTarget, worker: str) -> RouterTarget:
    """Under round robin, a worker's turn comes once the other one has answered."""
    probe = Ask([1], output_tokens=1)
    while worker.encode() in (await router.send(probe, router.encode(probe))).body:
        pass
    return router
