"""Keeps requests in SGLang's queue: for longer than its gRPC server waits, and with priorities."""

import asyncio
from math import ceil
from time import perf_counter

import aiohttp

from lib.harness.processes import BenchmarkError
from lib.sglang_check.cases import generate
from lib.sglang_check.servers import Setup, Way, serving

_REQUESTS, _ENGINE_TIMEOUT = 12, 2
_FLAGS = ("--max-running-requests=1", f"--grpc-response-timeout-secs={_ENGINE_TIMEOUT}")
_TRIAL_TOKENS, _MOST_TOKENS = 8, 1500


async def check_queue(session: aiohttp.ClientSession, setup: Setup) -> int:
    """Counts the requests that failed, or that differ from one which did not wait."""

    async def ask(url: str, tokens: int) -> object:
        body = generate({"max_new_tokens": tokens, "ignore_eos": True, "stream_interval": 1})
        async with session.post(url + "/generate", json=body) as response:
            reply = await response.json()
        return reply.get("output_ids", reply)

    async with serving(session, setup, "grpc-v1", _FLAGS) as urls:
        await ask(urls.engine, 1)  # The first request is slower than the rest.
        began = perf_counter()
        await ask(urls.engine, _TRIAL_TOKENS)
        # Each request is to run for about as long as the engine lets another wait.
        per_token = (perf_counter() - began) / _TRIAL_TOKENS
        tokens = min(ceil(_ENGINE_TIMEOUT / per_token), _MOST_TOKENS)
        expected = await ask(urls.engine, tokens)
        began = perf_counter()
        answers = await asyncio.gather(*(ask(urls.router, tokens) for _ in range(_REQUESTS)))
        if (seconds := perf_counter() - began) < 2 * _ENGINE_TIMEOUT:
            raise BenchmarkError(f"the queue emptied in {seconds:.1f} s, too soon to time out")
    for answer in (wrong := [answer for answer in answers if answer != expected]):
        print(f"grpc-v1, queue\n  engine: {expected}\n  router: {answer}")
    print(
        f"grpc-v1, queue: {_REQUESTS - len(wrong)} of {_REQUESTS} requests agree, "
        f"the last after {seconds:.0f} s, where the engine waits {_ENGINE_TIMEOUT} s",
        flush=True,
    )
    return len(wrong)


_PRIORITIES = 1, 5, 3  # too close together for one to displace a running request
_PRIORITY_FLAGS = ("--max-running-requests=1", "--enable-priority-scheduling")
_BLOCKING_TOKENS, _SECONDS_APART = 1500, 0.1


async def check_priority(session: aiohttp.ClientSession, setup: Setup, way: Way) -> int:
    """The router holds nothing back from a lone worker, so only the engine can reorder these."""
    ended: list[int] = []

    async def ask(url: str, number: int, priority: int) -> None:
        await asyncio.sleep(number * _SECONDS_APART)
        params = {"max_new_tokens": 8 if number else _BLOCKING_TOKENS, "ignore_eos": True}
        body = generate(params) | {"priority": priority}
        async with session.post(url + "/generate", json=body) as response:
            response.raise_for_status()
            await response.read()
        ended.append(priority)

    async with serving(session, setup, way, _PRIORITY_FLAGS) as urls:
        await ask(urls.router, 1, 0)  # The first request is slower than the rest.
        ended.clear()
        await asyncio.gather(*(ask(urls.router, *each) for each in enumerate((0, *_PRIORITIES))))
    is_right = ended == [0, *sorted(_PRIORITIES, reverse=True)]
    verdict = "as it should" if is_right else "which is wrong"
    print(f"{way}, priority: the requests ended in the order {ended}, {verdict}", flush=True)
    return int(not is_right)
