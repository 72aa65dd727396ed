"""Keeps requests in the queue of SGLang 1.0's gRPC server for longer than that server waits."""

import asyncio
import secrets
from time import perf_counter

import aiohttp

from lib.harness.processes import BenchmarkError
from lib.sglang_check.cases import generate
from lib.sglang_check.servers import Setup, serving

_REQUESTS, _TOKENS, _SECONDS_PER_TOKEN, _ENGINE_TIMEOUT = 12, 12, 0.1, 2
_ADMIN_KEY = secrets.token_hex()  # The engine takes /slow_down only with one.
_FLAGS = (
    "--max-running-requests=1",
    f"--grpc-response-timeout-secs={_ENGINE_TIMEOUT}",
    f"--admin-api-key={_ADMIN_KEY}",
)


async def check_queue(session: aiohttp.ClientSession, setup: Setup) -> int:
    """Counts the requests that failed, or that differ from one which did not wait."""
    body = generate({"max_new_tokens": _TOKENS, "ignore_eos": True, "stream_interval": 1})
    async with serving(session, setup, "grpc-v1", _FLAGS) as urls:

        async def ask(url: str) -> object:
            async with session.post(url + "/generate", json=body) as response:
                reply = await response.json()
            return reply.get("output_ids", reply)

        expected = await ask(urls.engine)
        slow = {"forward_sleep_time": _SECONDS_PER_TOKEN}
        admin = {"Authorization": f"Bearer {_ADMIN_KEY}"}
        async with session.post(urls.engine + "/slow_down", json=slow, headers=admin) as response:
            if not response.ok:
                raise BenchmarkError(f"the engine cannot be slowed: {await response.text()}")
        began = perf_counter()
        answers = await asyncio.gather(*(ask(urls.router) for _ in range(_REQUESTS)))
        seconds = perf_counter() - began
    for answer in (wrong := [answer for answer in answers if answer != expected]):
        print(f"grpc-v1, queue\n  engine: {expected}\n  router: {answer}")
    print(
        f"grpc-v1, queue: {_REQUESTS - len(wrong)} of {_REQUESTS} requests agree, "
        f"the last after {seconds:.0f} s, where the engine waits {_ENGINE_TIMEOUT} s",
        flush=True,
    )
    return len(wrong)
