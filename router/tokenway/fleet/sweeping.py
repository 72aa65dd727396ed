"""Tells a worker to abort everything, for the requests that an abort by id cannot reach.

SGLang names the samples of a request with `n` above 1 itself. And 0.5 heeds only the first abort of
an id, even if that was lost because the request had arrived during a pause.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import perf_counter
from typing import Any

from tokenway.backends.background import BackgroundCalls
from tokenway.fleet.member import Member
from tokenway.fleet.registry import Registry
from tokenway_pipeline.traffic import Traffic

_AGAIN_SECONDS = 0.5


class Sweeper:
    def __init__(self, registry: Registry, traffic: Traffic) -> None:
        self._registry = registry
        self._traffic = traffic
        self._background = BackgroundCalls()
        self._calls: dict[Member, asyncio.Task[Any]] = {}  # in flight
        self._watching: asyncio.Task[Any] | None = None
        self._controls = 0  # that are under way

    @asynccontextmanager
    async def sweeping(self, seconds: float, *, at_once: bool) -> AsyncIterator[None]:
        """Around a control that stops all requests. The sweeps go on while any is unconfirmed."""
        deadline = perf_counter() + seconds
        if at_once:
            for member in self._members(self._traffic.busy_workers()):
                self._sweep(member)
        if self._traffic.running and (self._watching is None or self._watching.done()):
            self._watching = self._background.start(self._watch())
        self._controls += 1
        try:
            yield
        finally:
            self._controls -= 1
        # One that arrived after the control's answer would abort the next requests.
        if self._calls:
            await asyncio.wait(self._calls.values(), timeout=deadline - perf_counter())

    async def _watch(self) -> None:
        traffic = self._traffic
        await asyncio.sleep(_AGAIN_SECONDS)
        while unconfirmed := traffic.busy_workers(only_aborted=True):
            is_all_stopping = self._controls and traffic.paused and traffic.has_only_aborted
            for member in self._members(unconfirmed):
                if is_all_stopping or not member.load:  # Never while it has wanted requests.
                    self._sweep(member)
            await asyncio.sleep(_AGAIN_SECONDS)

    def _members(self, urls: set[str]) -> list[Member]:
        return [member for member in self._registry.members if member.worker.url in urls]

    def _sweep(self, member: Member) -> None:
        if member not in self._calls:
            call = self._calls[member] = self._background.start(member.adapter.abort_all())
            call.add_done_callback(lambda _: self._calls.pop(member))
