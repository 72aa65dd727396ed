"""A request and its reply, in the form that a router and a simulator have in common."""

import time
from dataclasses import dataclass, field, fields
from itertools import cycle
from typing import Any, Protocol

from lib.harness.processes import BenchmarkError


@dataclass(frozen=True, slots=True)
class Ask:
    prompt: str | list[int]
    """A user's chat message, or ids for /generate."""
    output_tokens: int
    stream: bool = False
    stop: str | None = None
    logprobs: bool = False
    routed_experts: bool = False
    tools: tuple[dict[str, Any], ...] = ()
    top_logprobs: int = 0
    history: tuple[str, ...] = ()
    """The earlier messages, the user's and the assistant's in turn."""
    worker: int | None = None
    """The simulator that must serve it, where they differ."""

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, str)

    @property
    def messages(self) -> list[dict[str, Any]]:
        turns = zip(cycle(("user", "assistant")), (*self.history, self.prompt))
        return [{"role": role, "content": content} for role, content in turns]


@dataclass(slots=True)
class Recording:
    """A reply's bytes as they arrived. Parsing waits, so as to take no CPU from the measurement."""

    sent_at: float = field(default_factory=time.perf_counter)
    pieces: list[tuple[float, bytes]] = field(default_factory=list)

    def add(self, piece: bytes) -> None:
        self.pieces.append((time.perf_counter() - self.sent_at, piece))

    @property
    def body(self) -> bytes:
        return b"".join(piece for _, piece in self.pieces)


@dataclass(frozen=True, slots=True)
class Content:
    prompt_tokens: int
    completion_tokens: int
    finish_reason: str
    text: str
    ids: list[int] = field(default_factory=list)
    """Only /generate shows them."""
    logprobs: list[float] = field(default_factory=list)
    experts_checksum: int | None = None
    top_texts: list[str] = field(default_factory=list)
    """The candidates of every position, end to end."""
    top_logprobs: list[float] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Reply:
    content: Content
    arrivals: list[float]
    """Seconds from sending to each token of a stream, or to the end of a whole reply."""


class Target(Protocol):
    """Where the load goes. Only `send` runs while the clocks do."""

    async def aclose(self) -> None: ...

    def encode(self, ask: Ask) -> bytes: ...

    async def send(self, ask: Ask, request: bytes) -> Recording: ...

    def decode(self, ask: Ask, recording: Recording) -> Reply: ...


def check_complete(ask: Ask, content: Content) -> None:
    _expect("completion_tokens", content.completion_tokens, ask.output_tokens)
    _expect("finish_reason", content.finish_reason, "length")
    _expect("the number of logprobs", len(content.logprobs), ask.output_tokens * ask.logprobs)
    candidates = ask.output_tokens * ask.top_logprobs
    _expect("the number of top logprobs", len(content.top_logprobs), candidates)
    _expect("the presence of experts", content.experts_checksum is not None, ask.routed_experts)


def check_same(content: Content, reference: Content) -> None:
    """The simulator's output follows from its prompt, so this proves the prompt's ids too."""
    for name in (each.name for each in fields(Content)):
        _expect(name, getattr(content, name), getattr(reference, name))


def _expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise BenchmarkError(f"wrong reply: {what} is {got!r:.200}, and should be {wanted!r:.200}")
