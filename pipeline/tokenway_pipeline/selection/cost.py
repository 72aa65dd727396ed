"""The default rule: the worker on which a job costs least, in tokens of prefill."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tokenway_pipeline.fleet import Lineup, Role, Worker
from tokenway_pipeline.fleet.cache import tokens_in
from tokenway_pipeline.selection.policies import Chooser, winner
from tokenway_pipeline.selection.query import Query
from tokenway_pipeline.selection.room import can_run

# A token that is prefilled again also delays the requests behind it, and evicts another's.
UNCACHED_WEIGHT = 12
REQUEST_WEIGHT = 100
# Requests beyond the mean cost their square, so that a popular prefix spreads to more workers.
CROWDING_WEIGHT = 100
# Where a lower priority keeps every worker busy, waiting for a cached prefix is seldom worth it.
URGENT_UNCACHED_WEIGHT = 2
_FULL_WORKER_COST = 1e9

# Of these workers, the one that costs least apart from its cache, and that cost.
_LeastBusy = Callable[[Sequence[Worker]], tuple[Worker, float]]


class Cost(Chooser):
    holds_requests = True

    def choose_among(self, query: Query, workers: Lineup) -> Worker:
        if workers[0].role is Role.DECODE:
            return workers[winner(workers, [worker.kv_tokens for worker in workers])]
        if query.standing and query.standing.is_urgent(query.now):
            return _cheapest(query, workers, partial(_soonest, query), URGENT_UNCACHED_WEIGHT)
        mean = sum([worker.load + worker.other_requests for worker in workers]) // len(workers)
        return _cheapest(query, workers, partial(_least_busy, query, mean), UNCACHED_WEIGHT)


def _cheapest(query: Query, rivals: Lineup, least_busy: _LeastBusy, weight: int) -> Worker:
    """Only a worker with more of the prompt can beat the least busy, so the rest go unsearched."""
    (keys, _), prompt, index = query.blocks(), query.prompt_tokens, query.job.pool.block_index
    best, lowest = rivals[0], math.inf
    while rivals:
        worker, busyness = least_busy(rivals)
        held = worker.cache.count_held(keys)
        cost = busyness + weight * (prompt - tokens_in(held))
        if cost < lowest or (cost == lowest and worker.last_picked < best.last_picked):
            best, lowest = worker, cost
        if held == len(keys) or len(rivals) == 1:
            break
        rivals = rivals.holding(keys[held], index)
    return best


def _least_busy(query: Query, mean: int, workers: Sequence[Worker]) -> tuple[Worker, float]:
    now, speed = query.now, query.job.pool.prefill_speed.tokens_per_second
    best, lowest = workers[0], math.inf
    most = 1 << 29  # With more requests than this, a worker costs more than the best so far.
    for worker in workers:
        load = worker.load + worker.other_requests
        if load > most:
            continue
        wait = worker.backlog.busy_until - now
        cost = wait * speed if wait > 0.0 else 0.0
        if worker.reserved:
            cost += query.reserved_tokens(worker)
        cost += REQUEST_WEIGHT * load
        if load > mean:
            cost += CROWDING_WEIGHT * (load - mean) * (load - mean)
        if cost < lowest or (cost == lowest and worker.last_picked < best.last_picked):
            best, lowest, most = worker, cost, int(cost) // REQUEST_WEIGHT
    return best, lowest


def _soonest(query: Query, workers: Sequence[Worker]) -> tuple[Worker, float]:
    """Little but its own first token counts. The lower priority evens out the loads."""
    prompt, best, lowest = query.prompt_tokens, workers[0], math.inf
    for worker, cost in zip(workers, query.queued_tokens(workers), strict=True):
        if cost > lowest or (cost == lowest and worker.last_picked >= best.last_picked):
            continue
        if worker.role is not Role.PREFILL and not can_run(worker, prompt):
            cost += _FULL_WORKER_COST
        if cost < lowest or (cost == lowest and worker.last_picked < best.last_picked):
            best, lowest = worker, cost
    return best, lowest
