"""Keeps the registry in step with the workers that were added and removed through the API.

Workers from flags, the config file and discovery are not shared: every process has its own source.
"""

import asyncio
import logging
from time import monotonic

from tokenway.fleet.member import Member
from tokenway.fleet.registry import Registry
from tokenway.peers import Peers
from tokenway.peers.messages import Method, StateUpdate, WorkerEntry

logger = logging.getLogger(__name__)

# A worker that refuses connections is given this long to open its port.
_UNREACHABLE_SECONDS = 3.0


class RegistrySync:
    def __init__(self, registry: Registry, peers: Peers) -> None:
        self._registry = registry
        self.peers = peers
        self._state = peers.state
        self._applied: dict[str, WorkerEntry] = {}  # the entries that stand behind a member
        for address, entry in self._state.workers.items():
            self._apply(address, entry)
        self._state.at_worker_change.append(self._apply)
        peers.bus.at_heartbeat.append(self._record_vanished)
        peers.rpc.register(Method.AWAIT_WORKER, self.becomes_routable)

    def is_registered(self, address: str) -> bool:
        """Whether the API has added it."""
        return address in self._applied

    def was_removed(self, address: str, *, since: int) -> bool:
        entry = self._state.workers.get(address)
        return entry is not None and entry.removed and entry.stamp > since

    def drop_if_key_is_lost(self, url: str) -> None:
        """So that it can be registered anew, with its key."""
        member = self._registry.find(url)
        entry = self._applied.get(str(member.address)) if member else None
        if member and entry and entry.lacks_api_key:
            del self._applied[str(member.address)]
            self._registry.remove(member)

    async def share(self, member: Member, api_key: str | None, seconds: float) -> None:
        """Returns when every peer can route to it, or has tried for so long."""
        address, worker = str(member.address), member.worker
        if known := self._applied.get(address):
            api_key = api_key or known.api_key
        entry = self._applied[address] = WorkerEntry(
            self._state.next_stamp(address),
            url=worker.url,
            worker_type=worker.role,
            bootstrap_port=member.given_bootstrap_port,
            has_api_key=api_key is not None,
            api_key=api_key,
        )
        self._state.write(StateUpdate({address: entry}))
        await self.peers.rpc.call(Method.AWAIT_WORKER, address, seconds)

    async def remove(self, member: Member) -> None:
        """Returns when no peer routes to it."""
        self._registry.remove(member)
        self._record_removal(str(member.address))
        await self.peers.rpc.call(Method.AWAIT_WORKER, str(member.address), 0)

    async def becomes_routable(self, url: str, seconds: float) -> bool:
        began = monotonic()
        while not (member := self._registry.find(url)) or not member.worker.health.answers_probes:
            patience = _UNREACHABLE_SECONDS if not member or member.unreachable else seconds
            if monotonic() - began >= min(patience, seconds):
                return False
            await asyncio.sleep(0.01)
        return True

    def _apply(self, address: str, entry: WorkerEntry) -> None:
        member, before = self._registry.find(address), self._applied.pop(address, None)
        # What was said before this router started does not overrule its flags.
        if member and not before and entry.stamp < self.peers.router_started:
            return
        if member and (entry.removed or not _describes(entry, member, before)):
            self._registry.remove(member)
        if entry.removed:
            return
        if entry.lacks_api_key:
            logger.warning("no running router knows the key of %s; register it anew", address)
        try:
            self._registry.add(entry.url, entry.worker_type, entry.bootstrap_port, entry.api_key)
        except ValueError as error:
            logger.warning("a worker in the shared list cannot be used: %s", error)
        else:
            self._applied[address] = entry

    def _record_removal(self, address: str) -> None:
        self._state.write(
            StateUpdate({address: WorkerEntry(self._state.next_stamp(address), True)})
        )

    def _record_vanished(self) -> None:
        """Discovery has removed a worker that was also registered through the API."""
        for address in [address for address in self._applied if not self._registry.find(address)]:
            self._record_removal(address)


def _describes(entry: WorkerEntry, member: Member, before: WorkerEntry | None) -> bool:
    has_same_key = before is None or before.api_key == entry.api_key
    return member.worker.role is entry.worker_type and has_same_key
