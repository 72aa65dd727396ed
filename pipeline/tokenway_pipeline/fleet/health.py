"""Whether a worker should get requests: the probes' verdict, and what its requests showed.

A request can be the cause of its own failure, so it counts once against a worker. And when a pair
is silent, either worker can be the cause, so the count waits until one of them is heard again.
"""

import asyncio
from collections.abc import Callable, Container
from time import perf_counter

from tokenway_pipeline.base.settings import BreakerSettings

_LONGEST_PAUSE_FACTOR = 32
_SERVING_SECONDS = 5.0
_REMEMBERED_REQUESTS = 1024
_REMEMBERED_SECONDS = 600.0


class Health:
    """One for each engine process, shared by its data-parallel ranks."""

    def __init__(self, breaker: BreakerSettings | None) -> None:
        self._breaker = breaker
        self._answers_probes = False
        self._ejected = False
        self._pause = 0.0
        self._next_trial = 0.0
        self._passed_trials = 0
        self._last_failure = 0.0
        self.routable = False
        self.on_change: Callable[[], None] = lambda: None  # of `routable`
        self.failures = 0  # of requests, in a row
        self.heard = 0.0  # when it last sent output
        # Another model can have taken its port if it was in doubt after it was last described.
        self.described = 0.0
        self.doubted = 0.0
        self.suspected = asyncio.Event()  # asks for a probe now
        # By partner, the requests that the two left unanswered, and whether each was a trial here.
        self.silent_with: dict[Health, dict[int, bool]] = {}

    @property
    def answers_probes(self) -> bool:
        return self._answers_probes

    @property
    def is_sending(self) -> bool:
        return perf_counter() - self.heard < _SERVING_SECONDS

    @property
    def is_doing_well(self) -> bool:
        """Whether it is in service, and has sent output since any request failed on it."""
        return self.routable and (not self.failures or self.heard > self._last_failure)

    def set_probe_verdict(self, alive: bool) -> None:
        for partner in list(self.silent_with):  # Its outage explains their silence.
            self._part_from(partner)
        if alive and not self._answers_probes:
            # It was down and is back, which explains the requests that failed.
            self._ejected, self.failures, self._next_trial = False, 0, 0.0
        self._answers_probes = alive
        self._update()

    def may_take_trial(self, *, despite_probes: bool = False) -> bool:
        if self._breaker is None or not (self._answers_probes or despite_probes):
            return False
        return perf_counter() >= self._next_trial

    def begin_request(self) -> bool:
        """Whether this request is a trial. The next one then waits for its result, or a pause."""
        if self.routable or self._breaker is None:
            return False
        self._next_trial = perf_counter() + (self._pause or self._breaker.first_pause)
        return True

    def passed_trial(self) -> None:
        self._next_trial = 0.0
        self._passed_trials += 1
        if self._breaker and self._passed_trials >= self._breaker.successes_to_restore:
            self._ejected, self.failures = False, 0
            self._update()
        if not self._answers_probes:
            self.suspected.set()

    def succeeded(self) -> None:
        self.failures = 0

    def failed(self, *, trial: bool) -> None:
        """For the worker's own faults. A client's error never comes here."""
        now, breaker = perf_counter(), self._breaker
        if breaker and not self._ejected and now - self._last_failure > breaker.window:
            self.failures, self._pause = 0, 0.0
        self.failures += 1
        self._last_failure = self.doubted = now
        self.suspected.set()
        if breaker and (
            trial or (self.failures >= breaker.failures_to_eject and not self._ejected)
        ):
            longest = breaker.first_pause * _LONGEST_PAUSE_FACTOR
            self._pause = min(2 * self._pause or breaker.first_pause, longest)
            self._next_trial, self._passed_trials, self._ejected = now + self._pause, 0, True
            self._update()

    def doubt(self) -> None:
        """A request failed here, which does not count against it."""
        self.doubted = perf_counter()
        self.suspected.set()

    def fell_silent(self, partner: "Health", request: int, *, trial: bool) -> None:
        requests = self.silent_with.setdefault(partner, {})
        if len(requests) < _REMEMBERED_REQUESTS:
            requests[request] = trial

    def answered(self, beside: Container["Health"], failed: "FailedRequests") -> None:
        """So the fault lay with its silent partners, except one that it is working `beside`."""
        for partner in list(self.silent_with):
            requests = self._part_from(partner)
            if partner not in beside:
                trial = any(requests.values())
                for request in requests:
                    failed.count(request, partner, trial=trial)
                    trial = False

    def _part_from(self, partner: "Health") -> dict[int, bool]:
        del self.silent_with[partner]
        return partner.silent_with.pop(self)

    def _update(self) -> None:
        was, self.routable = self.routable, self._answers_probes and not self._ejected
        if self.routable != was:
            self.on_change()


class FailedRequests:
    """The requests that have counted against workers, each known by a hash of its body."""

    def __init__(self) -> None:
        self.counted: dict[int, set[Health]] = {}
        self._latest = 0.0

    def count(self, request: int, health: Health, *, trial: bool) -> None:
        workers = self.counted[request] = self.counted.pop(request, set())  # now the newest
        self._latest = perf_counter()
        if len(self.counted) > _REMEMBERED_REQUESTS:
            del self.counted[next(iter(self.counted))]
        if health in workers:
            health.doubt()
        else:
            workers.add(health)
            health.failed(trial=trial)

    def served(self, request: int) -> None:
        """It can be served, so its next failure is a worker's fault again."""
        self.counted.pop(request, None)
        if perf_counter() - self._latest > _REMEMBERED_SECONDS:
            self.counted.clear()
