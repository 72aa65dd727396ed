"""What a workload is made of: prompts, simulators, and flows of requests."""

import copy
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Literal, Self

from lib.benchmark.exchange import Ask
from tokenway_pipeline.model.tokenizer import Tokenizer

_WORD, _ENDING = re.compile(rb" [a-z]{2,}"), re.compile(rb"[a-z]{2,5}")
# Real text keeps bringing names and rare words, which a tokenizer's word cache does not hold.
_COINED_WORD_SHARE = 0.05
_NUMBER_SHARE = 0.01
_COMMA_SHARE = 0.06


class Prompts:
    """Text is the vocabulary's words at Zipf's frequencies, in sentences and paragraphs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._random = random.Random(0)
        self._ids = [id_ for id_ in range(tokenizer.size) if id_ not in tokenizer.special_tokens]
        pieces = [tokenizer.piece(id_) for id_ in self._ids]
        # BPE gives out its ids roughly in order of frequency.
        self._words = [piece[1:].decode() for piece in pieces if _WORD.fullmatch(piece)]
        self._endings = [piece.decode() for piece in pieces if _ENDING.fullmatch(piece)]
        self._zipf = list(accumulate(1 / (rank + 3) for rank in range(len(self._words))))

    def anew(self) -> Self:
        """The same prompts from the start, without reading the vocabulary again."""
        fresh = copy.copy(self)
        fresh._random = random.Random(0)
        return fresh

    def ids(self, count: int) -> list[int]:
        return self._random.choices(self._ids, k=count)

    def text(self, characters: int) -> str:
        sentences, length = [], 0
        while length < characters:
            sentences.append(self._sentence())
            length += len(sentences[-1])
        return "".join(sentences)[:characters]

    def _sentence(self) -> str:
        draw = self._random
        words = draw.choices(self._words, cum_weights=self._zipf, k=draw.randint(6, 30))
        ending = ".\n\n" if draw.random() < 0.2 else ". "
        return " ".join(map(self._vary, words)).rstrip(",").capitalize() + ending

    def _vary(self, word: str) -> str:
        draw = self._random
        if draw.random() < _COINED_WORD_SHARE:
            word = draw.choice(self._words) + draw.choice(self._endings)
        elif draw.random() < _NUMBER_SHARE:
            word = str(draw.randrange(3000))
        return word + "," if draw.random() < _COMMA_SHARE else word


Unit = Literal["request", "token", "prompt token", "byte written"]
Script = list[tuple["Flow", list[list[Ask]]]]
"""Each flow with its sessions. One client sends a session's requests, in order."""

_ANSWER_CHARACTERS = 600


@dataclass(frozen=True, slots=True)
class Flow:
    ask: Callable[[Prompts, int], Ask]
    """Makes one request, for so many tokens of output."""
    sessions: int
    output_tokens: int
    clients: int | None = None
    """Each takes the next session when it is free. With None, every session has its own."""
    spacing: float = 0
    """Seconds from one client's start to the next's."""
    turns: int = 1

    def scaled(self, sessions: float, tokens: float) -> Self:
        return replace(
            self,
            sessions=max(1, round(self.sessions * sessions)),
            output_tokens=max(2, round(self.output_tokens * tokens)),
        )

    def session(self, prompts: Prompts) -> list[Ask]:
        asks = [self.ask(prompts, self.output_tokens)]
        while len(asks) < self.turns:
            history = (*asks[-1].history, str(asks[-1].prompt), prompts.text(_ANSWER_CHARACTERS))
            asks.append(replace(self.ask(prompts, self.output_tokens), history=history))
        return asks


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    title: str
    flow: Flow
    """The one whose latency is measured."""
    beside: tuple[Flow, ...] = ()
    unit: Unit = "request"
    aim: float | None = None
    """The most CPU that Tokenway may spend, as a multiple of SMG's, or on another API of chat's."""
    workers: tuple[tuple[str, ...], ...] = ((),)
    """The flags of each simulator."""
    layout: Literal["pool", "pair", "pinned", "split"] = "pool"
    """A pair is a prefill and a decode worker. When pinned, each request names its worker.

    When split, Tokenway has the first worker. SMG has the second, which is on HTTP.
    """
    router_flags: tuple[str, ...] = ()
    """Given to both routers."""
    chat_template: Path | None = None
    """In place of the model's own, for the routers and for the replies to expect."""
    warm_up: tuple[float, float] = (1 / 8, 1)
    """Its share of the sessions, and of their output."""
    repeats: bool = False
    """Every round sends the same prompts, since no cache in a router could gain by them."""
    lead_in: float = 0
    """The share of the flow that builds the load up, and whose latency is left out."""
    has_floor: bool = False

    def scaled(self, sessions: float, tokens: float) -> Self:
        flow, *beside = (each.scaled(sessions, tokens) for each in (self.flow, *self.beside))
        return replace(self, flow=flow, beside=tuple(beside))

    def script(self, prompts: Prompts) -> Script:
        return [
            (flow, [flow.session(prompts) for _ in range(flow.sessions)])
            for flow in (self.flow, *self.beside)
        ]
