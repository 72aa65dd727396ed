"""What a workload is made of: simulators, and flows of requests."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

from benchmark.exchange import Ask
from benchmark.prompts import Prompts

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
    """The most CPU that Tokenway may spend, as a multiple of SMG's."""
    workers: tuple[tuple[str, ...], ...] = ((),)
    """The flags of each simulator."""
    layout: Literal["pool", "pair", "pinned"] = "pool"
    """A pair is a prefill and a decode worker. When pinned, each request names its worker."""
    router_flags: tuple[str, ...] = ()
    """Given to both routers."""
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
