"""The default policy: what the request would cost on each worker, in tokens of prefill."""

from collections.abc import Sequence

from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.selection.policies import Policy
from tokenway_pipeline.selection.query import Query

# A token that is prefilled again also delays the requests behind it, and evicts another's.
UNCACHED_WEIGHT = 16
REQUEST_WEIGHT = 100
# Requests beyond the mean cost their square, so that a popular prefix spreads to more workers.
CROWDING_WEIGHT = 100


class Cost(Policy):
    holds_requests = True

    def score(self, query: Query, workers: Sequence[Worker]) -> Sequence[float]:
        if workers[0].role is Role.DECODE:
            return [worker.kv_tokens for worker in workers]
        prompt = query.prompt_tokens
        loads = [worker.load + worker.other_requests for worker in workers]
        mean = sum(loads) / len(loads)
        return [
            queued
            + UNCACHED_WEIGHT * (prompt - cached)
            + REQUEST_WEIGHT * load
            + (CROWDING_WEIGHT * (load - mean) * (load - mean) if load > mean else 0)
            for queued, cached, load in zip(
                query.queued_tokens(workers), query.cached_tokens(workers), loads, strict=True
            )
        ]
