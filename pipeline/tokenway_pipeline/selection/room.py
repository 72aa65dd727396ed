"""When a worker has room for one more request: in its prefill queue, its batch and its memory.

Work that is inside an engine cannot be overtaken. So a request that yields to a higher priority
needs more room than others, and leaves some.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from heapq import nsmallest

from tokenway_pipeline.fleet import Pool, Role, Worker
from tokenway_pipeline.fleet.backlog import FEWEST_TOKENS_TO_TIME
from tokenway_pipeline.selection.filters import candidates, likeliest
from tokenway_pipeline.selection.query import Query

# For a worker that does not say how much it prefills in one step.
DEFAULT_BATCH_TOKENS = 4096
# The most. Some is needed, so that the engine does not stand idle while the next request travels.
_YIELDING_BATCHES = 1 / 8
# On a guessed speed, which no first token corrects, a worker may be idle when it is thought full.
_BATCHES_ON_A_GUESS = 8
# The part of a worker's batch and memory that a yielding request leaves free.
_HEADROOM = 1 / 16
# How long a higher priority may have to wait for a worker, as a part of its longer prefills.
_TOLERATED_WAIT = 0.25
# A worker that is kept free may stand idle, which would cost a smaller pool too much.
_FEWEST_TO_SPARE_ONE = 8
_SPREAD_SECONDS = 0.25


def seconds_until_prefill(workers: Iterable[Worker], now: float, batches: float = 1.0) -> float:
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
    workers: Sequence[Worker]
    decodes: Sequence[Worker] = ()
    if chosen is None:
        entries, decodes = candidates(job)
        workers = likeliest(entries, failed)
    else:
        workers = [chosen] if chosen.healthy and chosen in job.pool.workers else []
    if not workers:
        return 0.0
    if standing is None:
        return seconds_until_prefill(workers, now, factor) if is_measured else 0.0
    yields, tokens = standing.yields(now) and not is_owed, query.prompt_tokens
    # From 0 to 1, so that peers do not all see the same room at the same moment.
    spread = hash((query.arrived, tokens, now // _SPREAD_SECONDS)) % 101 / 101
    headroom, batches = (_HEADROOM, _YIELDING_BATCHES * spread) if yields else (0.0, 1.0)
    is_timed = is_measured or (standing.is_stream and tokens >= FEWEST_TOKENS_TO_TIME)
    if not is_timed:
        batches = 1.0 if standing.is_stream else _BATCHES_ON_A_GUESS
    decodes = [worker for worker in decodes if worker.healthy]
    can_decode = not decodes or any(can_run(worker, tokens, headroom) for worker in decodes)
    able = (
        worker
        for worker in workers
        if chosen or not query.reserved_tokens(worker)
        if (can_decode if worker.role is Role.PREFILL else can_run(worker, tokens, headroom))
    )
    seconds = seconds_until_prefill(able, now, factor * batches)
    if not seconds and yields and is_timed:
        tolerated = _TOLERATED_WAIT * (0.5 + spread / 2) * standing.higher_prompt_tokens(now)
        return _seconds_until_spare(job.pool, tokens, tolerated, now)
    return seconds


def _seconds_until_spare(pool: Pool, tokens: int, tolerated: float, now: float) -> float:
    """A long prefill must not take the last worker that a short, higher one could have soon."""
    if tokens <= tolerated:
        return 0.0
    ends = [w.backlog.busy_until for w in pool.workers if w.healthy and w.role is not Role.DECODE]
    if len(ends) < _FEWEST_TO_SPARE_ONE:
        return 0.0
    return max(0.0, nsmallest(2, ends)[1] - now - tolerated / pool.prefill_speed.tokens_per_second)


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
