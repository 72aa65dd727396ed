"""Runs a call on other peers, and waits until each has answered or is gone."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, TypeVarTuple

from tokenway.sharing.mesh import BEAT_SECONDS, BEATS_TO_EXPIRE, Mesh, Message

logger = logging.getLogger(__name__)

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Question(Message):
    number: int
    name: str
    arguments: list[Any]


class Answer(Message):
    number: int
    value: Any = None


@dataclass(slots=True)
class _Open:
    question: Question
    awaited: set[str]
    answers: dict[str, Any] = field(default_factory=dict)
    complete: asyncio.Event = field(default_factory=asyncio.Event)

    def settle(self, peer: str, value: object = None) -> None:
        self.awaited.discard(peer)
        if value is not None:
            self.answers[peer] = value
        if not self.awaited:
            self.complete.set()


class Questions:
    """Arguments and answers are plain values, as in JSON."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._numbers = itertools.count()
        self._open: dict[int, _Open] = {}
        self._handlers: dict[str, Callable[..., Awaitable[Any]]] = {}
        # Kept for a while, so that a question which is repeated runs only once.
        self._answering: dict[tuple[str, int], asyncio.Task[Any]] = {}
        mesh.on(Question, self._take_question)
        mesh.on(Answer, self._take_answer)
        mesh.at_beat.append(self._repeat)
        mesh.at_departure.append(self._give_up_on)

    def answer(self, name: str, handler: Callable[..., Awaitable[Any]]) -> None:
        self._handlers[name] = handler

    async def ask(self, name: str, *arguments: object, to: str = "") -> dict[str, Any]:
        """By peer. One that does not know the question, or answers None, is left out."""
        awaited = {peer for peer in self._mesh.peers if peer.startswith(to)}
        if not awaited:
            return {}
        question = Question(next(self._numbers), name, list(arguments))
        self._mesh.tell(question, to)
        asked = self._open[question.number] = _Open(question, awaited)
        try:
            await asked.complete.wait()
        finally:
            del self._open[question.number]
        return asked.answers

    def everywhere(
        self, name: str, handler: Callable[[*Arguments], Awaitable[T]]
    ) -> Callable[[*Arguments], Awaitable[list[T]]]:
        """Makes a call that runs `handler` here and on every peer. This peer's result is first."""
        self.answer(name, handler)

        async def call(*arguments: *Arguments) -> list[T]:
            if not self._mesh.peers:
                return [await handler(*arguments)]
            theirs, own = await asyncio.gather(self.ask(name, *arguments), handler(*arguments))
            return [own, *theirs.values()]

        return call

    def _take_question(self, sender: str, question: Question) -> None:
        key = (sender, question.number)
        if key not in self._answering:
            self._answering[key] = asyncio.create_task(self._work_out(sender, question))
        elif self._answering[key].done():
            self._mesh.tell(self._answering[key].result(), sender)

    async def _work_out(self, sender: str, question: Question) -> Answer:
        answer = Answer(question.number)
        try:
            if handler := self._handlers.get(question.name):
                answer.value = await handler(*question.arguments)
        except Exception:  # The asker must not wait for ever.
            logger.exception("%r, asked by router %s, failed", question.name, sender)
        self._mesh.tell(answer, sender)
        asyncio.get_running_loop().call_later(
            2 * BEAT_SECONDS * BEATS_TO_EXPIRE, self._answering.pop, (sender, question.number)
        )
        return answer

    def _take_answer(self, sender: str, answer: Answer) -> None:
        if asked := self._open.get(answer.number):
            asked.settle(sender, answer.value)

    def _repeat(self) -> None:
        for asked in self._open.values():
            for peer in asked.awaited:
                self._mesh.tell(asked.question, peer)

    def _give_up_on(self, peer: str) -> None:
        for asked in self._open.values():
            asked.settle(peer)
