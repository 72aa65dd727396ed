"""Gives a peer that is new, or was cut off, what the others have learned about routing."""

import asyncio
import logging
import math
from collections.abc import Iterator
from itertools import takewhile

from tokenway.backends.background import BackgroundCalls
from tokenway.sharing.announcing import AnnouncingSelector
from tokenway.sharing.hearing import Hearing
from tokenway.sharing.mesh import Message, Reconnected
from tokenway.sharing.news import Assigned, Event, News, target_name
from tokenway.sharing.roster import Roster

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 20.0
# For listed workers, when there is no peer to say which of them are up.
_UNVOUCHED_SECONDS = 5.0
# A store drops a listener for which too much is waiting, so a large memory goes in paced parts.
_KEYS_IN_A_MESSAGE = 5000
_PAUSE_SECONDS = 0.002


class Estimates(Message):
    target: str
    blocks: dict[int, int]  # as in CacheModel
    queued_tokens: int


class CatchingUp:
    def __init__(self, roster: Roster, hearing: Hearing, selector: AnnouncingSelector) -> None:
        self._peers = peers = roster.peers
        self._roster = roster
        self._hearing = hearing
        self._selector = selector
        self._background = BackgroundCalls()
        peers.mesh.on(Estimates, self._take_estimates)
        peers.mesh.on(Reconnected, self._repeat_recent_keys)

    async def run(self) -> None:
        """Before the first request, so that it finds the workers that the other peers have."""
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._learn()
        except TimeoutError:
            logger.warning("serving without all that the other routers know, which is slow to come")
        self._peers.questions.answer("routable", self._routable)
        self._peers.questions.answer("teach", self._teach)

    async def _learn(self) -> None:
        mesh, questions = self._peers.mesh, self._peers.questions
        # Its own router's processes come first, and then those that were heard last.
        order = [(not p.startswith(mesh.router), mesh.peers[p], p) for p in self._peers.serving]
        for *_, peer in sorted(order):
            for urls in (await questions.ask("routable", to=peer)).values():
                await self._reach(urls, _PATIENCE_SECONDS / 2)
                await questions.ask("teach", mesh.name, to=peer)
                return
        listed = self._peers.ledger.workers
        await self._reach([url for url in listed if not listed[url].removed], _UNVOUCHED_SECONDS)

    async def _reach(self, urls: list[str], seconds: float) -> None:
        await asyncio.gather(*(self._roster.becomes_routable(url, seconds) for url in urls))

    async def _routable(self) -> list[str]:
        return [worker.url for worker, _ in self._hearing.targets.values() if worker.healthy]

    async def _teach(self, learner: str) -> None:
        await self._send_keys(math.inf, learner)
        for name, (worker, _) in list(self._hearing.targets.items()):
            seconds = max(0.0, worker.backlog.busy_until - self._selector.clock.time())
            if worker.cache.blocks:
                queued = int(seconds * worker.backlog.tokens_per_second)
                # A plain dict of an OrderedDict's items keeps the order of their last use.
                blocks = dict(worker.cache.blocks.items())
                self._peers.mesh.tell(Estimates(name, blocks, queued), learner)
                await asyncio.sleep(_PAUSE_SECONDS)

    def _take_estimates(self, _: str, estimates: Estimates) -> None:
        if target := self._hearing.targets.get(estimates.target):
            worker, pool = target
            self._selector.note_indexed(pool)
            worker.cache.adopt(estimates.blocks)
            worker.backlog.reported(estimates.queued_tokens, self._selector.clock.time())

    def _repeat_recent_keys(self, _: str, reconnected: Reconnected) -> None:
        mesh = self._peers.mesh
        # The oldest process speaks for its router.
        if not any(p.startswith(mesh.router) and p < mesh.name for p in self._peers.serving):
            self._background.start(self._send_keys(reconnected.seconds_away, ""))

    async def _send_keys(self, seconds: float, to: str) -> None:
        for events in self._recent_keys(self._selector.clock.time() - seconds):
            self._peers.mesh.tell(News(events), to)
            await asyncio.sleep(_PAUSE_SECONDS)

    def _recent_keys(self, since: float) -> Iterator[list[Event]]:
        for policy in set(self._selector.manual.values()):
            latest_first = reversed(policy.assigned.items())
            recent = list(takewhile(lambda item: item[1].used >= since, latest_first))[::-1]
            for start in range(0, len(recent), _KEYS_IN_A_MESSAGE):
                yield [
                    Assigned(target_name(assignment.worker), digest, assignment.moves)
                    for (digest, _), assignment in recent[start : start + _KEYS_IN_A_MESSAGE]
                ]
