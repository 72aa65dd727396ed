"""The rows of the benchmark."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from benchmark.exchange import Ask
from benchmark.prompts import Prompts
from benchmark.servers import HTTP_WORKER


@dataclass(frozen=True, slots=True)
class Amount:
    requests: int
    output_tokens: int


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    title: str
    target: float
    """The most CPU that Tokenway may spend, as a multiple of SMG's."""
    ask: Callable[[Prompts, int], Ask]
    """Makes one request, for so many tokens of output."""
    clients: int
    warm_up: Amount
    measured: Amount
    unit: Literal["request", "token"] = "request"
    workers: tuple[tuple[str, ...], ...] = ((),)
    """The flags of each simulator."""
    router_flags: tuple[str, ...] = ()
    """Given to both routers."""

    @property
    def units(self) -> int:
        return self.measured.requests * (self.measured.output_tokens if self.unit == "token" else 1)

    def asks(self, prompts: Prompts, amount: Amount) -> list[Ask]:
        return [self.ask(prompts, amount.output_tokens) for _ in range(amount.requests)]


_STREAM = Workload(
    name="stream",
    title="128 chat streams, 40 tokens/s each, a stop string set",
    target=1.0,
    ask=lambda prompts, tokens: Ask(prompts.text(200), tokens, stream=True, stop="\n\nUser:"),
    clients=128,
    warm_up=Amount(requests=128, output_tokens=20),
    measured=Amount(requests=128, output_tokens=160),
    unit="token",
    workers=(("--decode-step-seconds", "0.025", "--stream-interval", "1"),),
)
# The shape of Qwen3-30B-A3B.
_EXPERTS = ("--num-layers", "48", "--num-experts", "128", "--experts-per-token", "8")

WORKLOADS = (
    _STREAM,
    Workload(
        name="short",
        title="short chat, 16 tokens out, 32 clients",
        target=1.0,
        ask=lambda prompts, tokens: Ask(prompts.text(200), tokens),
        clients=32,
        warm_up=Amount(requests=256, output_tokens=16),
        measured=Amount(requests=1500, output_tokens=16),
    ),
    Workload(
        name="long-prompt",
        title="chat with a new prompt of 60,000 characters, 4 clients",
        target=0.3,
        ask=lambda prompts, tokens: Ask(prompts.text(60_000), tokens),
        clients=4,
        warm_up=Amount(requests=16, output_tokens=16),
        measured=Amount(requests=100, output_tokens=16),
        workers=(("--context-length", "32768"),),
    ),
    Workload(
        name="rollout",
        title="/generate, 4,096 ids in, 2,048 out with logprobs, 8 clients",
        target=1.5,
        ask=lambda prompts, tokens: Ask(prompts.ids(4096), tokens, logprobs=True),
        clients=8,
        warm_up=Amount(requests=32, output_tokens=2048),
        measured=Amount(requests=240, output_tokens=2048),
    ),
    Workload(
        name="relay",
        title="256 rollouts at once from HTTP workers, 512 ids in, 512 out with logprobs "
        "and routed experts (2 MB each)",
        target=1.5,
        ask=lambda prompts, tokens: Ask(
            prompts.ids(512), tokens, logprobs=True, routed_experts=True
        ),
        clients=256,
        warm_up=Amount(requests=32, output_tokens=512),
        measured=Amount(requests=256, output_tokens=512),
        workers=((*HTTP_WORKER, *_EXPERTS, "--decode-step-seconds", "0.002"),) * 2,
        router_flags=("--policy", "round_robin"),
    ),
    # SMG does not pass `custom_params` on, so the simulator cannot be scripted to call the tool.
    replace(
        _STREAM,
        name="stream-parsers",
        title="as `stream`, with a tool offered, and plain text passing through both parsers",
        ask=lambda prompts, tokens: replace(_STREAM.ask(prompts, tokens), tools=True),
        router_flags=("--tool-call-parser", "qwen", "--reasoning-parser", "qwen3"),
    ),
)
