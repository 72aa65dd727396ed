"""Gathers this peer's news, and sends it in batches."""

import asyncio
from collections.abc import Sequence

from tokenway.sharing.mesh import Mesh
from tokenway.sharing.news import Event, News, target_name
from tokenway_pipeline.clock import Clock
from tokenway_pipeline.fleet import Worker

# News after a quiet spell goes at once. What follows it is gathered for this long.
_BATCH_SECONDS = 0.005


class Outbox:
    def __init__(self, mesh: Mesh, clock: Clock) -> None:
        self._mesh = mesh
        self._clock = clock
        self._events: list[Event] = []
        self._changed: set[Worker] = set()
        self._busy: set[Worker] = set()
        self._timer: asyncio.Handle | None = None
        mesh.at_beat.append(self._send_every_load)

    def add(self, *events: Event) -> None:
        self._events += events
        if self._timer is None:
            self.hurry()

    def add_loads(self, workers: Sequence[Worker]) -> None:
        self._changed.update(workers)
        self.add()

    def hurry(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._clock.call_later(0, self._send)

    def _send(self) -> None:
        self._timer = None
        if self._events or self._changed:
            self._mesh.tell(News(self._events, _own_loads(self._changed)))
            self._busy |= self._changed
            self._events, self._changed = [], set()
            self._timer = self._clock.call_later(_BATCH_SECONDS, self._send)

    def _send_every_load(self) -> None:
        self._busy = {w for w in self._busy | self._changed if w.load > w.peer_load}
        self._mesh.tell(News(loads=_own_loads(self._busy), has_every_load=True))


def _own_loads(workers: set[Worker]) -> dict[str, tuple[int, int]]:
    # One that was removed and registered again has two objects, and the new one counts.
    ordered = sorted(workers, key=lambda worker: worker.last_picked)
    return {target_name(w): (w.load - w.peer_load, w.own_tokens - w.peer_tokens) for w in ordered}
