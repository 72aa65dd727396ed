"""What the operator chose for a simulator, including the ways in which it is to go wrong."""

from argparse import ArgumentTypeError
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from tokenway.config.options import option
from tokenway_worker.core.job import RowKind
from tokenway_worker.settings import SIMULATOR, number

StatusName = Literal[
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
]
Interruption = Literal["fail", "hang", "truncate", "exit"]
Output = RowKind | Literal["sampling_mask", "output_store_ref"]


class Fault(Struct, frozen=True, forbid_unknown_fields=True):
    """`refuse` answers with a status at once. An interruption strikes after `after_tokens` tokens:

    `fail` ends the call with a status, `hang` goes silent until the request is aborted or
    cancelled, `truncate` ends the call as OK without `complete`, and `exit` ends the process.

    The rest leave something out and say nothing: `drop_output` the named `output`, or else all of
    them; `short_rows` the last expert row; `short_logprobs` the last logprob; `drop_kv_batch` a
    batch of cache events.
    """

    kind: Literal[
        "refuse", Interruption, "drop_output", "short_rows", "short_logprobs", "drop_kv_batch"
    ]
    after_tokens: Annotated[int, Meta(ge=0)] = 0
    code: StatusName = "UNAVAILABLE"
    message: str = "simulated fault"
    role: Literal["prefill", "decode"] | None = None
    rate: Annotated[float, Meta(ge=0, le=1)] = 1.0
    output: Output | None = None

    def __post_init__(self) -> None:
        if self.after_tokens and not self.interrupts:
            raise ValueError(f"after_tokens does not go with {self.kind}")
        if self.output and self.kind != "drop_output":
            raise ValueError(f"output does not go with {self.kind}")

    @property
    def interrupts(self) -> bool:
        return self.kind in get_args(Interruption)

    def drops(self, output: Output) -> bool:
        return self.kind == "drop_output" and self.output in (None, output)


def _parse_fault(text: str) -> Fault:
    """Reads a flag's value, such as `fail,after_tokens=5,rate=0.1`."""
    kind, *assignments = text.split(",")
    fields = dict(assignment.partition("=")[::2] for assignment in assignments)
    try:
        return msgspec.convert({"kind": kind, **fields}, Fault, strict=False)
    except msgspec.ValidationError as error:
        raise ArgumentTypeError(str(error)) from None


_COUNT, _AMOUNT = number(int, 1), number(float, 0)


@dataclass(slots=True)
class SimulatorSettings:
    """Speeds and faults may change while it runs."""

    prefill_tokens_per_second: float = option(
        0.0, SIMULATOR, "for uncached tokens, one prompt at a time; 0 is no limit", **_AMOUNT
    )
    decode_step_seconds: float = option(
        0.0, SIMULATOR, "a step gives each running request a token; 0 is no limit", **_AMOUNT
    )
    decode_seconds_per_request: float = option(
        0.0, SIMULATOR, "what each running request adds to a step", **_AMOUNT
    )
    max_running_requests: int | None = option(
        None, SIMULATOR, "that each rank runs at once (default: no limit)", **_COUNT
    )
    enable_priority_scheduling: bool = option(
        False, SIMULATOR, "prefill the highest `priority` first, and requests without one last"
    )
    page_size: int = option(16, SIMULATOR, "tokens in a block of the prefix cache", **_COUNT)
    max_total_tokens: int = option(1_024_000, SIMULATOR, "each rank's prefix cache", **_COUNT)
    default_max_new_tokens: int = option(128, SIMULATOR, "for requests that set no limit", **_COUNT)
    mean_reply_tokens: int | None = option(
        None, SIMULATOR, "emit EOS after so many tokens on average (default: never)", **_COUNT
    )
    vocab_size: int | None = option(
        None,
        SIMULATOR,
        "simulate a model that has no files; its last id is EOS",
        **number(int, 2, 2**24),
    )

    num_layers: int = option(4, SIMULATOR, "layers that route to experts", **_COUNT)
    num_experts: int = option(64, SIMULATOR, "experts in a layer", **number(int, 1, 2**16))
    experts_per_token: int = option(2, SIMULATOR, "the top-k of the routing", **_COUNT)
    indexer_layers: int = option(3, SIMULATOR, "layers with an attention indexer", **_COUNT)
    indexer_topk: int = option(5, SIMULATOR, "positions that an indexer picks", **_COUNT)
    hidden_size: int = option(8, SIMULATOR, "numbers in a hidden state", **_COUNT)
    decode_repeats_prompt_rows: bool = option(
        False,
        SIMULATOR,
        "as a decode worker, return wrong rows for the prompt too, like older engines",
    )
    output_store_dir: str | Path | None = option(
        None,
        SIMULATOR,
        "where the output store is, or `none` for a build without one "
        "(default: a temporary folder)",
        metavar="FOLDER",
    )

    dp_size: int = option(
        1,
        SIMULATOR,
        "ranks, each with its own cache, prefill queue and batch",
        **number(int, 1, 4096),
    )
    load_balance_method: Literal["round_robin", "follow_bootstrap_room"] = option(
        "round_robin",
        SIMULATOR,
        "for requests that name no rank",
        choices=("round_robin", "follow_bootstrap_room"),
    )
    is_embedding: bool = option(False, SIMULATOR, "make embeddings, and generate nothing")
    lora_paths: list[str] = option(
        [],
        SIMULATOR,
        "LoRA adapters, each with an output of its own; no file is read",
        action="store",
        nargs="+",
        metavar="NAME=PATH",
    )
    kv_events: bool = option(False, SIMULATOR, "serve SubscribeKvEvents")
    faults: list[Fault] = option(
        [],
        SIMULATOR,
        "refuse, fail, hang, truncate, exit, drop_output, short_rows, short_logprobs or "
        "drop_kv_batch, with after_tokens, rate, code, message, role and output, "
        "as in fail,after_tokens=5,rate=0.1; may be repeated",
        flag="fault",
        action="append",
        nargs=None,
        type=_parse_fault,
        metavar="KIND[,FIELD=VALUE...]",
    )

    def step_seconds(self, running: int) -> float:
        return self.decode_step_seconds + running * self.decode_seconds_per_request
