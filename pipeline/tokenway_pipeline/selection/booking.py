"""Enters a job in the estimates of the worker that got it, and takes it out again."""

from collections.abc import Callable, Sequence

from tokenway_pipeline.clock import Clock
from tokenway_pipeline.estimates.backlog import Charge
from tokenway_pipeline.estimates.blocks import pack
from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.selection.query import Query


class Booking:
    """Made at dispatch, so that the next request of a burst already sees this one."""

    __slots__ = (
        "_charge",
        "_clock",
        "_generation",
        "_on_room",
        "_query",
        "_tokens",
        "cached",
        "queued",
        "worker",
    )

    def __init__(
        self, query: Query, worker: Worker, clock: Clock, on_room: Callable[[], None]
    ) -> None:
        self.worker = worker
        self.cached, self.queued = 0, 0.0  # as they stood when the worker was chosen
        self._query = query
        self._clock = clock
        self._on_room = on_room
        self._tokens = query.prompt_tokens
        self._generation = worker.cache.generation
        self._charge: Charge | None = None
        worker.own_tokens += self._tokens
        if worker.role is not Role.DECODE:
            [self.cached] = query.cached_tokens([worker])
            [self.queued] = query.queued_tokens([worker])
            uncached, meter = max(1, self._tokens - self.cached), query.job.pool.prefill_speed
            self._charge = worker.backlog.charge(uncached, query.now, meter)
            worker.cache.add(query.blocks()[0])

    @property
    def blocks(self) -> list[int]:
        return self._query.blocks()[0]

    @property
    def charged_tokens(self) -> int:
        """0 on a decode worker, and once the prefill is over."""
        return self._charge.tokens if self._charge else 0

    def end_prefill(self, *, just_now: bool) -> None:
        if self._charge is not None:
            backlog, charge, self._charge = self.worker.backlog, self._charge, None
            (backlog.prefilled if just_now else backlog.give_back)(charge, self._clock.time())
            self._on_room()

    def add_output(self, ids: Sequence[int]) -> list[int]:
        """The next turn will begin with this prompt and this output. Gives the blocks entered."""
        cache = self.worker.cache
        if self.worker.role is Role.REGULAR and cache.generation == self._generation:
            keys, end = self._query.blocks()
            # The last token was never fed back in, so the engine has nothing for it.
            if more := end.advance(pack(ids[:-1]))[0]:
                cache.add(blocks := keys + more)
                return blocks
        return []

    def close(self) -> None:
        self.worker.own_tokens -= self._tokens
        self.end_prefill(just_now=False)
