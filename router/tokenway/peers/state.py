"""What the admin routes have set: the registered workers, the pause, and the required weights.

Every peer has a copy. Of two entries for one thing the later wins, so copies can be merged in any
order, and need no store to agree.
"""

from collections.abc import Callable

from msgspec import convert

from tokenway.peers.bus import MessageBus
from tokenway.peers.messages import Checksum, Method, StateUpdate, WorkerEntry, microseconds
from tokenway.peers.rpc import Rpc


class SharedState:
    def __init__(self, bus: MessageBus, rpc: Rpc) -> None:
        self.workers: dict[str, WorkerEntry] = {}  # by address
        self.at_worker_change: list[Callable[[str, WorkerEntry], object]] = []
        self.at_pause_change: list[Callable[[], object]] = []
        self.weight_versions: dict[str, str] = {}
        self._bus = bus
        self._rpc = rpc
        self._pause = (0, False)
        self._checksum = 0
        bus.on(StateUpdate, lambda _, entries: self._merge(entries))
        bus.on(Checksum, self._compare)
        bus.at_heartbeat.append(self._review)
        rpc.register(Method.COPY_STATE, self._copy)

    @property
    def paused(self) -> bool:
        return self._pause[1]

    def next_stamp(self, address: str) -> int:
        """Later than the entry that it replaces, even if that came from a faster clock."""
        known = self.workers.get(address)
        return max(microseconds(), known.stamp + 1 if known else 0)

    def write(self, entries: StateUpdate) -> None:
        self._bus.broadcast(entries)

    def write_pause(self, *, paused: bool, weight_versions: dict[str, str]) -> None:
        stamp = max(microseconds(), self._pause[0] + 1)
        self.write(StateUpdate(pause=(stamp, paused), weight_versions=weight_versions))

    def _merge(self, entries: StateUpdate) -> None:
        for address, entry in entries.workers.items():
            known = self.workers.get(address)
            if (known is None or entry.rank > known.rank) and not entry.has_lapsed:
                self.workers[address] = entry
                for changed in self.at_worker_change:
                    changed(address, entry)
        # A replica of the first release passes the same entry on without its versions.
        if (entries.pause, bool(entries.weight_versions)) > (
            self._pause,
            bool(self.weight_versions),
        ):
            self._pause, self.weight_versions = entries.pause, entries.weight_versions
            for pause_changed in self.at_pause_change:
                pause_changed()
        self._sum_up()

    async def copy_from(self, peer: str) -> None:
        for copy in (await self._rpc.call(Method.COPY_STATE, to=peer)).values():
            self._merge(convert(copy, StateUpdate))

    async def _copy(self) -> StateUpdate:
        return StateUpdate(self.workers, self._pause, self.weight_versions)

    def _review(self) -> None:
        self._sum_up()
        self._bus.send(Checksum(self._checksum))

    def _sum_up(self) -> None:
        self.workers = {name: entry for name, entry in self.workers.items() if not entry.has_lapsed}
        ranks = (entry.rank for entry in self.workers.values())
        self._checksum = (sum(map(sum, ranks)) + sum(self._pause)) % 2**63

    def _compare(self, sender: str, checksum: Checksum) -> None:
        if checksum.value != self._checksum:
            self._bus.send(StateUpdate(self.workers, self._pause, self.weight_versions), sender)
