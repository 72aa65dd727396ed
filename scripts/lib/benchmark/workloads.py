"""The rows that compare the routers' CPU, and the one that relays very large replies."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lib.benchmark import agent
from lib.benchmark.exchange import Ask
from lib.benchmark.targets.grpc_door import GRPC_DOOR
from lib.benchmark.traffic import Flow, Prompts, Workload
from lib.harness.servers import HTTP_WORKER

_TOOL = {
    "type": "function",
    "function": {
        "name": "search",
        "description": "Search the documentation.",
        "parameters": {
            "type": "object",
            "properties": {"query": {"type": "string"}, "limit": {"type": "integer"}},
            "required": ["query"],
        },
    },
}


def chat(characters: int = 200, **fields: Any) -> Callable[[Prompts, int], Ask]:
    return lambda prompts, tokens: Ask(prompts.text(characters), tokens, **fields)


def chat_stream(**fields: Any) -> Callable[[Prompts, int], Ask]:
    return chat(stream=True, stop="\n\nUser:", **fields)


def rollout(ids: int, **fields: Any) -> Callable[[Prompts, int], Ask]:
    return lambda prompts, tokens: Ask(prompts.ids(ids), tokens, logprobs=True, **fields)


def paced(tokens_per_second: float) -> tuple[str, ...]:
    return "--decode-step-seconds", str(1 / tokens_per_second)


def context(tokens: int) -> tuple[str, ...]:
    return "--context-length", str(tokens)


def _experts(layers: int, experts: int) -> tuple[str, ...]:
    return "--num-layers", str(layers), "--num-experts", str(experts), "--experts-per-token", "8"


def _top_logprobs(count: int) -> Workload:
    return Workload(
        f"top-{count}",
        f"chat, 128 tokens out with {count} top logprobs each, 4 clients",
        Flow(chat(logprobs=True, top_logprobs=count), 4096 // count, 128, clients=4),
    )


STREAMS = Workload(
    "stream",
    "128 chat streams of 160 tokens, 40 tokens/s each, a stop string set",
    Flow(chat_stream(), sessions=128, output_tokens=160),
    unit="token",
    workers=(paced(40),),
    warm_up=(1, 1 / 8),
    repeats=True,
)
SHORT = Workload(
    "short", "short chat, 16 tokens out, 32 clients", Flow(chat(), 1200, 16, clients=32)
)
_BRIEF_STREAMS = replace(STREAMS.flow, output_tokens=80)
_QWEN3_30B_A3B = _experts(48, 128)
_ROUND_ROBIN = ("--policy", "round_robin")

CPU_WORKLOADS = (
    replace(STREAMS, aim=0.75, has_floor=True),
    # As many tokens a second as `stream`, since more would saturate two cores.
    replace(
        STREAMS,
        name="stream-1024",
        title="1,024 chat streams of 32 tokens, 5 tokens/s each, opened over 2 s",
        flow=Flow(chat_stream(), sessions=1024, output_tokens=32, spacing=0.002),
        aim=0.75,
        workers=(paced(5),),
    ),
    # SMG does not pass `custom_params` on, so the simulator cannot be scripted to call the tool.
    replace(
        STREAMS,
        name="stream-parsers",
        title="as `stream`, 80 tokens, with a tool offered and plain text through both parsers",
        flow=replace(_BRIEF_STREAMS, ask=chat_stream(tools=(_TOOL,))),
        router_flags=("--tool-call-parser", "qwen", "--reasoning-parser", "qwen3"),
    ),
    replace(
        STREAMS,
        name="pair",
        title="as `stream`, 80 tokens, on a prefill/decode pair",
        flow=_BRIEF_STREAMS,
        workers=(paced(40),) * 2,
        layout="pair",
    ),
    replace(SHORT, aim=0.7),
    replace(
        SHORT,
        name="short-stop",
        title="as `short`, with a stop string set",
        flow=replace(SHORT.flow, ask=chat(stop="\n\nUser:")),
        aim=0.8,
    ),
    replace(SHORT, name="short-8", title="as `short`, over 8 workers", workers=((),) * 8),
    Workload(
        "conversation",
        "16 chats of 20 turns at once over 4 workers; a turn adds 900 characters, 16 tokens out",
        Flow(chat(300), sessions=16, output_tokens=16, turns=20),
        workers=((),) * 4,
    ),
    Workload(
        "agent-turn",
        "4 agents at once, each with its own 20 tools and 15 kB system prompt; "
        "each of 30 turns adds 2,000 characters, 16 tokens out",
        agent.AgentFlow(chat(2000), sessions=4, output_tokens=16, turns=30),
        aim=0.06,
        workers=(context(32_768),),
        router_flags=("--tool-call-parser", "qwen"),
        chat_template=agent.TEMPLATE,
    ),
    Workload(
        "long-prompt",
        "chat with a new prompt of 60,000 characters, 4 clients",
        Flow(chat(60_000), sessions=64, output_tokens=16, clients=4),
        aim=0.15,
        workers=(context(32_768),),
    ),
    Workload(
        "rollout",
        "/generate, 4,096 ids in, 2,048 out with logprobs, 8 clients",
        Flow(rollout(4096), sessions=160, output_tokens=2048, clients=8),
        aim=0.9,
    ),
    Workload(
        "rollout-experts",
        "as `rollout`, with routed experts (13 MB each), from an extended gRPC worker; "
        "SMG's gRPC has no field for them, so it relays an HTTP worker's reply",
        Flow(rollout(4096, routed_experts=True), sessions=24, output_tokens=2048, clients=4),
        workers=(_QWEN3_30B_A3B, (*HTTP_WORKER, *_QWEN3_30B_A3B)),
        layout="split",
        repeats=True,
    ),
    _top_logprobs(128),
    _top_logprobs(20),  # The most that SMG allows.
    Workload(
        "relay",
        "256 rollouts at once from 2 HTTP workers, 512 ids in, 512 out with logprobs "
        "and routed experts (2 MB each)",
        Flow(rollout(512, routed_experts=True), sessions=256, output_tokens=512),
        aim=1.0,
        workers=((*HTTP_WORKER, *_QWEN3_30B_A3B, *paced(500)),) * 2,
        router_flags=_ROUND_ROBIN,
        repeats=True,
    ),
    replace(
        STREAMS,
        name="relay-stream",
        title="as `stream`, 80 tokens, from 2 HTTP workers",
        flow=_BRIEF_STREAMS,
        aim=1.0,
        workers=((*HTTP_WORKER, *paced(40)),) * 2,
        router_flags=_ROUND_ROBIN,
    ),
)

_BY_NAME = {workload.name: workload for workload in CPU_WORKLOADS}
# Each with its API, which is also the name of its run in the row. Responses has no stop strings.
API_WORKLOADS = [
    *(
        (
            api,
            replace(
                STREAMS,
                name=f"stream-{api}",
                title=f"as `stream`, with no stop string, through /v1/{api}",
                flow=replace(STREAMS.flow, ask=chat(stream=True)),
                aim=1.15,
            ),
        )
        for api in ("responses", "messages")
    ),
    *(
        (
            GRPC_DOOR,
            replace(
                _BY_NAME[name],
                name=f"{name}-grpc",
                title=f"as `{name}`, through the gRPC door",
                aim=None,
                has_floor=False,
            ),
        )
        for name in ("stream", "short", "rollout")
    ),
]

LARGE_REPLY = Workload(
    "large-reply",
    "two replies of 80 MB relayed in turn, beside 16 streams from another HTTP worker",
    Flow(chat_stream(worker=0), sessions=16, output_tokens=300),
    beside=(Flow(rollout(32_000, routed_experts=True, worker=1), 2, 320, clients=1, spacing=0.1),),
    # With DeepSeek-V3's shape, the experts of 32,000 positions come to 80 MB of base64.
    workers=((*HTTP_WORKER, *paced(100)), (*HTTP_WORKER, *context(40_000), *_experts(58, 256))),
    layout="pinned",
    warm_up=(1 / 8, 1 / 8),
)
