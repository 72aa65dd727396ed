"""Where a job runs, and why."""

from collections.abc import Sequence
from typing import Protocol, Self

from tokenway_pipeline.fleet import Worker
from tokenway_pipeline.preparation.prepared import Job
from tokenway_pipeline.records import Record
from tokenway_pipeline.selection.booking import Booking


class Pick(Record):
    worker: Worker
    policy: str
    candidates: int
    requests: int  # that the worker had before this one
    booking: Booking | None  # None where the policy needs no estimates, or has no choice


class PlacementListener(Protocol):
    """Hears what becomes of each placement, for other routers that use the same workers."""

    @property
    def has_peers(self) -> bool:
        """Whether any of those routers is alive."""

    def placed(self, placement: "Placement") -> None: ...

    def prefill_ended(self, booking: Booking, *, at_first_token: bool) -> None:
        """It can come more than once, and only the first counts."""

    def output_cached(self, worker: Worker, blocks: list[int]) -> None: ...

    def closed(self, placement: "Placement") -> None: ...


class Placement(Record):
    """One worker, or a prefill worker and a decode worker. It counts as their load in a `with`."""

    job: Job  # in the form that these workers take
    workers: tuple[Worker, ...]
    picks: tuple[Pick, ...] = ()
    held_seconds: float = 0.0
    listener: PlacementListener | None = None

    def __enter__(self) -> Self:
        for worker in self.workers:
            worker.load += 1
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.load -= 1
        for pick in self.picks:
            if pick.booking:
                pick.booking.close()
        if self.listener:
            self.listener.closed(self)

    def first_output(self, *, is_first_token: bool) -> None:
        """The prefill is over. Only a first token, sent at once, tells how long it took."""
        if self.picks and (booking := self.picks[0].booking):
            booking.end_prefill(just_now=is_first_token)
            if self.listener:
                self.listener.prefill_ended(booking, at_first_token=is_first_token)

    def generated(self, ids: Sequence[int]) -> None:
        if ids and self.picks and (booking := self.picks[0].booking):
            blocks = booking.add_output(ids)
            if blocks and self.listener:
                self.listener.output_cached(booking.worker, blocks)
