"""Aborts, pauses and resumes the traffic of every peer. Each call returns when all have done it."""

import asyncio

from tokenway.backends.background import BackgroundCalls
from tokenway.fleet.broadcast import Failures, ask_all
from tokenway.fleet.registry import Registry
from tokenway.peers import Peers
from tokenway.peers.messages import Method
from tokenway_pipeline.run import Pipeline


class TrafficControl:
    def __init__(self, registry: Registry, pipeline: Pipeline, peers: Peers) -> None:
        self._registry = registry
        self._traffic = pipeline.traffic
        self._selector = pipeline.selector
        self._state = peers.state
        self._background = BackgroundCalls()
        everywhere = peers.rpc.everywhere
        self.abort = everywhere(Method.ABORT, self._abort)
        self.abort_all = everywhere(Method.ABORT_ALL, self._abort_all)
        self.forget_prefixes = everywhere(Method.FORGET_PREFIXES, self._forget_prefixes)
        self._settle_all = everywhere(Method.SETTLE, self._settle)
        self._resume_all = everywhere(Method.RESUME, self._resume)
        self._state.at_pause_change.append(self._follow_state)
        self._follow_state()

    async def pause(self, mode: str) -> None:
        was_paused = self._state.paused
        self._state.write_pause(paused=True)
        if mode == "abort" and not was_paused:
            await self.abort_all()
        else:
            await self._settle_all(mode == "wait")

    async def resume(self) -> Failures:
        """Gives the workers whose weight version could not be read."""
        # Shielded, or a client that hangs up would leave some peers paused and others not.
        return await asyncio.shield(self._resume_and_record())

    async def _resume_and_record(self) -> Failures:
        failures, *_ = await self._resume_all()
        self._state.write_pause(paused=False)
        await self._settle_all(False)  # The next pause, on any peer, must find this entry there.
        return failures

    def _follow_state(self) -> None:
        if self._state.paused:
            self._traffic.pause()
        elif self._traffic.paused:  # It was cut off when the others resumed.
            self._background.start(self._resume_late())

    async def _resume_late(self) -> None:
        await self._resume()
        if self._state.paused:
            self._traffic.pause()

    async def _abort(self, request_id: str) -> int:
        return self._traffic.abort(request_id)

    async def _abort_all(self) -> int:
        tickets = self._traffic.abort_all()
        busy = [member for member in self._registry.members if member.local_load]
        await asyncio.gather(*(m.adapter.abort_all() for m in busy), return_exceptions=True)
        for ticket in tickets:
            await ticket.ended()
        return len(tickets)

    async def _settle(self, waits: bool) -> None:
        while waits and self._traffic.paused and any(m.local_load for m in self._registry.members):
            await asyncio.sleep(0.02)

    async def _resume(self) -> Failures:
        registry = self._registry
        _described, failures = await ask_all(registry.members, registry.describe, only_alive=True)
        self._selector.forget_prefixes()
        self._traffic.resume()
        return failures

    async def _forget_prefixes(self) -> None:
        self._selector.forget_prefixes()
