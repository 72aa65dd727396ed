"""Asks a router where it sent a request."""

import json
import random

from tests.support.simulators import until

EXPLAIN = {"X-Tokenway-Explain": "1"}


def ids(seed, count=300):
    return random.Random(seed).choices(range(20, 200), k=count)


def body(prompt, tokens=1, **fields):
    field = "text" if isinstance(prompt, str) else "input_ids"
    sampling = {"max_new_tokens": tokens, "ignore_eos": True}
    return {field: prompt, "sampling_params": sampling, **fields}


def legs(answer):
    assert answer.status == 200, answer.text
    return json.loads(answer.headers["X-Tokenway-Route"])


async def route(cluster, prompt, *, key=None, **fields):
    """What the router says about the request's first worker."""
    headers = EXPLAIN | ({"X-SMG-Routing-Key": key} if key else {})
    return legs(await cluster.post("/generate", body(prompt, **fields), headers=headers))[0]


def targets(cluster):
    return [target for member in cluster.router.registry.members for target in member.targets]


async def join(cluster, worker):
    assert (await cluster.post("/workers", {"url": worker.url})).status < 300
    await until(lambda: any(t.url == worker.url and t.healthy for t in targets(cluster)))
