"""When a worker has room for one more request: in its prefill queue, its batch and its memory.

Work that is inside an engine cannot be overtaken. So a request that yields to a higher priority
needs more room than others, and leaves some.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.selection.filters import candidates, likeliest
from tokenway_pipeline.selection.query import Query

# For a worker that does not say how much it prefills in one step.
DEFAULT_BATCH_TOKENS = 4096
# Enough that the engine does not stand idle while the next request travels.
_YIELDING_BATCHES = 0.125
# On a guessed speed, a worker could be thought full while it stands idle.
_BATCHES_ON_A_GUESS = 8
# The part of a worker's batch and memory that a yielding request leaves free.
_HEADROOM = 1 / 16


def seconds_until_prefill(workers: Sequence[Worker], now: float, batches: float = 1.0) -> float:
    """Until one of them has no more than so many batches to prefill. 0 if one has now."""
    soonest = math.inf
    for worker in workers:
        backlog, batch = worker.backlog, worker.profile.prefill_batch or DEFAULT_BATCH_TOKENS
        seconds = backlog.busy_until - now - batches * batch / backlog.tokens_per_second
        if seconds <= 0 or worker.load == worker.reserved:
            return 0.0
        soonest = min(soonest, seconds)
    return soonest


def can_run(worker: Worker, prompt_tokens: int, headroom: float = 0.0) -> bool:
    """Whether the engine would start it without waiting for another request to end."""
    running, profile = worker.requests - worker.reserved, worker.profile
    if worker.load == worker.reserved:
        return True
    share = (1 - headroom) * (profile.dp_size if worker.dp_rank is None else 1)
    if profile.max_running and running + 1 > share * profile.max_running:
        return False
    if worker.tokens_beyond_prompt is None or not profile.cache_tokens:
        return True
    tokens = worker.kv_tokens + prompt_tokens + (running + 1) * worker.tokens_beyond_prompt
    return tokens <= share * profile.cache_tokens


def seconds_until_room(
    query: Query,
    failed: Mapping[Worker, int],
    chosen: Worker | None,
    now: float,
    factor: float,
    is_owed: bool,
) -> float:
    """On the chosen worker, or else on any. 0 too if it has nothing left to wait for."""
    job, standing = query.job, query.standing
    is_measured = job.pool.prefill_speed.is_measured
    decodes: list[Worker] = []
    if chosen is None:
        entries, decodes = candidates(job)
        workers = likeliest(entries, failed)
    else:
        workers = [chosen] if chosen.healthy and chosen in job.pool.workers else []
    if not workers:
        return 0.0
    if standing is None:
        return seconds_until_prefill(workers, now, factor) if is_measured else 0.0
    yields, tokens = standing.yields and not is_owed, query.prompt_tokens
    headroom, batches = (_HEADROOM, _YIELDING_BATCHES) if yields else (0.0, 1.0)
    can_decode = any(w.healthy and can_run(w, tokens, headroom) for w in decodes) or not any(
        w.healthy for w in decodes
    )
    able = [
        worker
        for worker in workers
        if chosen or not (worker.reserved and query.reserved_tokens(worker))
        if (can_decode if worker.role is Role.PREFILL else can_run(worker, tokens, headroom))
    ]
    return seconds_until_prefill(
        able, now, factor * (batches if is_measured else _BATCHES_ON_A_GUESS)
    )


@contextmanager
def reservation(query: Query, worker: Worker, uncached_tokens: int) -> Iterator[None]:
    """While a job waits for the chosen worker, policies count it as if it were there."""
    assert query.standing is not None
    level = query.standing.level

    def count(sign: int) -> None:
        worker.load += sign
        worker.reserved += sign
        worker.reserved_tokens[level] += sign * max(1, uncached_tokens)

    count(1)
    try:
        yield
    finally:
        count(-1)
