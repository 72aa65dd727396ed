"""What the admin routes have set: the registered workers, and the pause.

Every peer has a copy. Of two entries for one thing the later wins, so copies can be merged in any
order, and need no store to agree.
"""

import time
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct, convert

from tokenway.sharing.mesh import Mesh, Message
from tokenway.sharing.questions import Questions
from tokenway_pipeline.fleet import Role

# A replica that is cut off for longer than this can bring a removed worker back.
_REMOVALS_KEPT_MICROSECONDS = 7 * 86_400 * 10**6


class Entry(Struct, omit_defaults=True):
    """Its JSON is the stored format, which every later release must read."""

    stamp: Annotated[int, Meta(ge=0, lt=2**62)]  # microseconds since 1970
    removed: bool = False
    url: str = ""  # as it was spelled
    worker_type: Role = Role.REGULAR
    bootstrap_port: int | None = None
    has_api_key: bool = False
    api_key: str | None = None  # goes from peer to peer, and is never stored

    @property
    def rank(self) -> tuple[int, bool, bool]:
        return self.stamp, self.removed, self.api_key is not None

    @property
    def lacks_api_key(self) -> bool:
        return self.has_api_key and self.api_key is None

    @property
    def has_lapsed(self) -> bool:
        return self.removed and self.stamp < microseconds() - _REMOVALS_KEPT_MICROSECONDS


class Entries(Message):
    workers: dict[str, Entry] = {}  # noqa: RUF012 - msgspec copies it
    pause: tuple[int, bool] = (0, False)  # its stamp, and whether it holds


class Checksum(Message):
    value: int


def microseconds() -> int:
    return time.time_ns() // 1000


class Ledger:
    def __init__(self, mesh: Mesh, questions: Questions) -> None:
        self.workers: dict[str, Entry] = {}  # by address
        self.at_worker_change: list[Callable[[str, Entry], object]] = []
        self.at_pause_change: list[Callable[[], object]] = []
        self._mesh = mesh
        self._questions = questions
        self._pause = (0, False)
        self._checksum = 0
        mesh.on(Entries, lambda _, entries: self._merge(entries))
        mesh.on(Checksum, self._compare)
        mesh.at_beat.append(self._review)
        questions.answer("ledger", self._copy)

    @property
    def paused(self) -> bool:
        return self._pause[1]

    def next_stamp(self, address: str) -> int:
        """Later than the entry that it replaces, even if that came from a faster clock."""
        known = self.workers.get(address)
        return max(microseconds(), known.stamp + 1 if known else 0)

    def write(self, entries: Entries) -> None:
        self._mesh.proclaim(entries)

    def write_pause(self, *, paused: bool) -> None:
        self.write(Entries(pause=(max(microseconds(), self._pause[0] + 1), paused)))

    def _merge(self, entries: Entries) -> None:
        for address, entry in entries.workers.items():
            known = self.workers.get(address)
            if (known is None or entry.rank > known.rank) and not entry.has_lapsed:
                self.workers[address] = entry
                for changed in self.at_worker_change:
                    changed(address, entry)
        if entries.pause > self._pause:
            self._pause = entries.pause
            for pause_changed in self.at_pause_change:
                pause_changed()
        self._sum_up()

    async def copy_from(self, peer: str) -> None:
        for copy in (await self._questions.ask("ledger", to=peer)).values():
            self._merge(convert(copy, Entries))

    async def _copy(self) -> Entries:
        return Entries(self.workers, self._pause)

    def _review(self) -> None:
        self._sum_up()
        self._mesh.tell(Checksum(self._checksum))

    def _sum_up(self) -> None:
        self.workers = {name: entry for name, entry in self.workers.items() if not entry.has_lapsed}
        ranks = (entry.rank for entry in self.workers.values())
        self._checksum = (sum(map(sum, ranks)) + sum(self._pause)) % 2**63

    def _compare(self, sender: str, checksum: Checksum) -> None:
        if checksum.value != self._checksum:
            self._mesh.tell(Entries(self.workers, self._pause), sender)
