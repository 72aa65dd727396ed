"""Aborts, pauses and resumes the traffic of every peer.

Each call returns when all peers and workers have confirmed, or when its time is up. It then names
those that have not.
"""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import convert

from tokenway.backends.background import BackgroundCalls
from tokenway.fleet.broadcast import Failures, ask_all
from tokenway.fleet.registry import Registry
from tokenway.fleet.sweeping import Sweeper
from tokenway.peers import Peers, silent_process
from tokenway.peers.messages import Method
from tokenway_pipeline.run import Pipeline
from tokenway_pipeline.traffic import interrupting
from tokenway_pipeline.traffic.interrupting import Interruption

PauseMode = Literal["abort", "retract", "wait", "in_place"]
# What a peer can be asked to do. "abort_started" spares the requests that wait out a pause.
Action = Literal[
    "abort_id", "abort_prefix", "abort_all", "abort_started", "retract", "wait", "in_place"
]

CONFIRM_SECONDS = 10.0
DRAIN_SECONDS = 600.0
_DESCRIBE_SECONDS = 5.0
# What a peer gets beyond its own time, for its answer to arrive.
_ANSWER_SECONDS = 2.0
_NAMED_REQUESTS = 100


@dataclass(slots=True)
class Outcome:
    aborted: int = 0
    retracted: int = 0
    failed: Failures = field(default_factory=list)


class TrafficControl:
    def __init__(self, registry: Registry, pipeline: Pipeline, peers: Peers) -> None:
        self._registry = registry
        self._traffic = pipeline.traffic
        self._selector = pipeline.selector
        self._peers = peers
        self._state = peers.state
        self._background = BackgroundCalls()
        self._sweeper = Sweeper(registry, pipeline.traffic)
        register = peers.rpc.register
        register(Method.INTERRUPT, self._interrupt)
        register(Method.CONTINUE, self._resume)
        register(Method.FORGET_PREFIXES, self._forget_prefixes)
        # What a replica of the first release asks.
        register(Method.ABORT, lambda rid: self._count_aborted("abort_id", rid))
        register(Method.ABORT_ALL, lambda: self._count_aborted("abort_all", ""))
        register(Method.SETTLE, self._settle)
        register(Method.RESUME, lambda: self._resume({}))
        self._state.at_pause_change.append(self._follow_state)
        self._follow_state()

    async def pause(self, mode: PauseMode, seconds: float | None) -> Outcome:
        was_paused = self._state.paused
        self._state.write_pause(paused=True, weight_versions=self._state.weight_versions)
        if mode == "abort":
            return await self.interrupt("abort_started" if was_paused else "abort_all", "", seconds)
        return await self.interrupt(mode, "", seconds)

    async def interrupt(self, action: Action, rid: str, seconds: float | None) -> Outcome:
        if seconds is None:
            seconds = DRAIN_SECONDS if action == "wait" else CONFIRM_SECONDS
        answers = await asyncio.gather(
            self._interrupt(action, rid, seconds),
            *(self._interrupt_at(peer, action, rid, seconds) for peer in self._peers.serving),
        )
        done = [answer for answer in answers if isinstance(answer, Interruption)]
        outcome = Outcome(sum(one.aborted for one in done), sum(one.retracted for one in done))
        outcome.failed = _unconfirmed_workers(done, action, seconds)
        # An id that was found needs no word from the processes that do not have it.
        if action != "abort_id" or not outcome.aborted:
            outcome.failed += self._with_silent(a for a in answers if isinstance(a, dict))
        return outcome

    async def resume(self, weight_versions: Mapping[str, str]) -> Failures:
        """`weight_versions` are those that the workers must have, as the registry takes them."""
        # Shielded, or a client that hangs up would leave some peers paused and others not.
        return await asyncio.shield(self._resume_and_record(dict(weight_versions)))

    async def forget_prefixes(self) -> Failures:
        await self._forget_prefixes()
        return await self._tell_all(Method.FORGET_PREFIXES)

    async def _resume_and_record(self, versions: dict[str, str]) -> Failures:
        failures, *theirs = await asyncio.gather(
            self._resume(versions),
            *(self._resume_at(peer, versions) for peer in self._peers.serving),
        )
        self._state.write_pause(paused=False, weight_versions=versions)
        # The next pause, on any peer, must find that entry there.
        late = await self._tell_all(Method.SETTLE, False)
        return failures + self._with_silent([*(f for found in theirs for f in found), *late])

    async def _tell_all(self, method: Method, *arguments: object) -> Failures:
        _, silent = await self._peers.rpc.call_within(_ANSWER_SECONDS, method, *arguments)
        return self._with_silent(map(silent_process, silent))

    def _with_silent(self, failures: Iterable[dict[str, Any]]) -> Failures:
        """With the processes that had fallen silent before they could be asked."""
        every = [*failures, *map(silent_process, self._peers.bus.silent)]
        return list({failure["process"]: failure for failure in every}.values())

    async def _interrupt_at(
        self, peer: str, action: Action, rid: str, seconds: float
    ) -> Interruption | dict[str, Any]:
        ask = self._peers.rpc.ask
        try:
            async with asyncio.timeout(seconds + _ANSWER_SECONDS):
                if (answer := await ask(peer, Method.INTERRUPT, action, rid, seconds)) is not None:
                    return convert(answer, Interruption)
                if self._peers.is_own(peer):  # It is starting, and has no requests.
                    return Interruption()
                match action:
                    case "abort_prefix":
                        return _older_release(peer, "rid_prefix")
                    case "abort_id":
                        aborted = await ask(peer, Method.ABORT, rid)
                    case "wait" | "in_place":
                        aborted = await ask(peer, Method.SETTLE, action == "wait")
                    case _:  # It cannot retract.
                        aborted = await ask(peer, Method.ABORT_ALL)
                return Interruption(aborted or 0)
        except TimeoutError:
            return silent_process(peer)

    async def _resume_at(self, peer: str, versions: dict[str, str]) -> Failures:
        ask = self._peers.rpc.ask
        try:
            async with asyncio.timeout(_DESCRIBE_SECONDS + _ANSWER_SECONDS):
                if await ask(peer, Method.CONTINUE, versions) is None:
                    is_serving = await ask(peer, Method.RESUME) is not None
                    return [_older_release(peer, "weight_version")] * (
                        is_serving and bool(versions)
                    )
        except TimeoutError:
            return [silent_process(peer)]
        return []

    # What each peer does for its own requests.

    async def _interrupt(self, action: Action, rid: str, seconds: float) -> Interruption:
        traffic = self._traffic
        match action:
            case "abort_id":
                return await interrupting.await_aborts(traffic, traffic.abort(rid), seconds)
            case "abort_prefix":
                return await interrupting.await_aborts(traffic, traffic.abort_prefix(rid), seconds)
            case "abort_all" | "abort_started":
                spares = action == "abort_started"
                async with self._sweeper.sweeping(seconds, at_once=True):
                    return await interrupting.abort_all(traffic, seconds, spares_unstarted=spares)
            case "retract":
                # Not at once, or a peer's request would end as aborted before it is retracted.
                async with self._sweeper.sweeping(seconds, at_once=False):
                    return await interrupting.retract_all(traffic, seconds)
            case "wait":
                return await interrupting.drain(traffic, seconds)
        return Interruption()

    async def _count_aborted(self, action: Action, rid: str) -> int:
        return (await self._interrupt(action, rid, CONFIRM_SECONDS)).aborted

    async def _settle(self, waits: bool) -> None:
        if waits:
            await interrupting.drain(self._traffic, float("inf"))

    async def _resume(self, weight_versions: dict[str, str]) -> Failures:
        registry = self._registry
        registry.require_versions(weight_versions)
        failures = await self.read_versions()
        self._selector.forget_prefixes()
        self._traffic.resume()
        return failures

    async def read_versions(self) -> Failures:
        registry = self._registry
        _described, failures = await ask_all(
            registry.members, registry.describe, _DESCRIBE_SECONDS, only_alive=True
        )
        return failures

    async def _forget_prefixes(self) -> None:
        self._selector.forget_prefixes()

    def _follow_state(self) -> None:
        self._registry.require_versions(self._state.weight_versions)
        if self._state.paused:
            self._traffic.pause()
        elif self._traffic.paused:  # It was cut off when the others resumed.
            self._background.start(self._resume_late())

    async def _resume_late(self) -> None:
        await self._resume(self._state.weight_versions)
        if self._state.paused:
            self._traffic.pause()


def _unconfirmed_workers(done: list[Interruption], action: Action, seconds: float) -> Failures:
    by_worker: dict[str, list[str]] = {}
    for interruption in done:
        for url, ids in interruption.unconfirmed.items():
            by_worker.setdefault(url, []).extend(ids)
    what = "finish" if action == "wait" else "confirm the end of"
    return [
        {
            "worker": url,
            "error": f"it did not {what} {len(ids)} of its requests within {seconds:g} s",
            "requests": ids[:_NAMED_REQUESTS],
        }
        for url, ids in by_worker.items()
    ]


def _older_release(peer: str, name: str) -> dict[str, Any]:
    return {"process": peer.strip("/"), "error": f"this replica's release does not know {name}"}
