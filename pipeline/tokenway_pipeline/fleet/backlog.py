"""The prefill that a worker has still to do, and the speed at which it does it."""

import math
from typing import NamedTuple

# Until first tokens have shown the real speed.
_ASSUMED_TOKENS_PER_SECOND = 10_000.0
# The time of a shorter prefill is mostly overhead.
FEWEST_TOKENS_TO_TIME = 1024
_SAMPLES_TO_TRUST = 8
_KEPT_PER_SAMPLE = 0.95


class SpeedMeter:
    __slots__ = ("_samples", "_seconds", "_tokens", "is_measured", "tokens_per_second")

    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0
        self._samples = 0
        self.is_measured = False
        self.tokens_per_second = _ASSUMED_TOKENS_PER_SECOND

    def add(self, tokens: int, seconds: float) -> None:
        # A ratio of sums, since the prompts of one batch show their first tokens all at once.
        self._tokens = self._tokens * _KEPT_PER_SAMPLE + tokens
        self._seconds = self._seconds * _KEPT_PER_SAMPLE + seconds
        self._samples += 1
        self.is_measured = self._samples >= _SAMPLES_TO_TRUST
        self.tokens_per_second = self._tokens / max(self._seconds, 1e-6)


class Charge(NamedTuple):
    tokens: int
    total: int  # all the tokens charged to the worker, up to and with these
    placed: float
    starts: float  # as estimated when it was placed, like `due`
    due: float


class Backlog:
    """Takes the worker to prefill in order of arrival, so one time stands for the whole queue.

    A charge thus lapses by itself after its estimated time. A first token sets the estimate right.
    """

    __slots__ = ("_done", "_meter", "_pool_meter", "_timed", "_total", "busy_until")

    def __init__(self) -> None:
        self.busy_until = -math.inf
        self._meter = self._pool_meter = SpeedMeter()
        self._total = self._done = 0
        self._timed = (-math.inf, 0)  # the last first token that was timed, and its `total`

    @property
    def tokens_per_second(self) -> float:
        return (self._meter if self._meter.is_measured else self._pool_meter).tokens_per_second

    def charge(self, tokens: int, now: float, pool_meter: SpeedMeter) -> Charge:
        """The pool's speed stands in for the worker's own until that is known."""
        self._pool_meter = pool_meter
        starts = max(now, self.busy_until)
        self.busy_until = starts + tokens / self.tokens_per_second
        self._total += tokens
        return Charge(tokens, self._total, now, starts, self.busy_until)

    def prefilled(self, charge: Charge, now: float) -> None:
        """Its first token has come at this very moment."""
        if charge.total > self._done:
            self._done = charge.total
            self._time(charge, now)
            self.busy_until = now + (self._total - charge.total) / self.tokens_per_second

    def give_back(self, charge: Charge, now: float) -> None:
        """It is over, and nobody saw when its prefill ended."""
        if charge.total > self._done and now < charge.due:
            self.busy_until -= charge.due - max(now, charge.starts)
            self._timed = (-math.inf, 0)

    def reported(self, tokens: int, now: float) -> None:
        """The worker says that this much is waiting."""
        self.busy_until = max(self.busy_until, now + tokens / self.tokens_per_second)

    def _time(self, charge: Charge, now: float) -> None:
        since, total = self._timed
        if charge.placed > since:
            if charge.starts > charge.placed:  # It waited behind work whose end was not seen.
                self._timed = (now, charge.total)
                return
            since, total = charge.placed, charge.total - charge.tokens
        if charge.total - total >= FEWEST_TOKENS_TO_TIME:
            self._meter.add(charge.total - total, now - since)
            self._pool_meter.add(charge.total - total, now - since)
            self._timed = (now, charge.total)
