"""The default policy: what the request would cost on each worker, in tokens of prefill."""

import math
from collections.abc import Sequence

from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.selection.policies import Policy, winner
from tokenway_pipeline.selection.query import Query

# A token that is prefilled again also delays the requests behind it, and evicts another's.
UNCACHED_WEIGHT = 12
REQUEST_WEIGHT = 100
# Requests beyond the mean cost their square, so that a popular prefix spreads to more workers.
CROWDING_WEIGHT = 100


class Cost(Policy):
    holds_requests = True

    def score(self, query: Query, workers: Sequence[Worker]) -> Sequence[float]:
        if workers[0].role is Role.DECODE:
            return [worker.kv_tokens for worker in workers]
        loads = [worker.load + worker.other_requests for worker in workers]
        mean = sum(loads) // len(loads)
        busyness = [
            queued + REQUEST_WEIGHT * load + CROWDING_WEIGHT * (load - mean) * (load - mean)
            if load > mean
            else queued + REQUEST_WEIGHT * load
            for queued, load in zip(query.queued_tokens(workers), loads, strict=True)
        ]
        # Only a worker with more of the prompt can beat the least busy, so the rest go unsearched.
        least_busy = winner(workers, busyness)
        places = [least_busy, *query.better_cached(workers[least_busy], workers)]
        prompt, scores = query.prompt_tokens, [math.inf] * len(workers)
        cached = query.cached_tokens([workers[place] for place in places])
        for place, tokens in zip(places, cached, strict=True):
            scores[place] = busyness[place] + UNCACHED_WEIGHT * (prompt - tokens)
        return scores
