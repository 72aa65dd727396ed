"""A routing policy that keeps long prompts out of the way of short ones.

PYTHONPATH=docs/examples tokenway serve --policy long_and_short:LongAndShort ...
"""

from collections.abc import Sequence

from tokenway import Policy, Query, Worker


class LongAndShort(Policy):
    def score(self, query: Query, workers: Sequence[Worker]) -> list[float]:
        """Long prompts go to the first worker. The others share the rest, by work to do."""
        if query.prompt_tokens > 2000:
            return [0 if worker is workers[0] else 1 for worker in workers]
        queued, cached = query.queued_tokens(workers), query.cached_tokens(workers)
        scores = [ahead - held for ahead, held in zip(queued, cached, strict=True)]
        return [float("inf"), *scores[1:]]
