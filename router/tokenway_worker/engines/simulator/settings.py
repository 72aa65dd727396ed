"""What the operator chose for a simulator, including the ways in which it is to go wrong."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from tokenway_worker.core.job import RowKind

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


def parse_fault(text: str) -> Fault:
    """Reads a flag's value, such as `fail,after_tokens=5,rate=0.1`. Raises ValueError."""
    kind, *assignments = text.split(",")
    fields = dict(assignment.partition("=")[::2] for assignment in assignments)
    try:
        return msgspec.convert({"kind": kind, **fields}, Fault, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


@dataclass(slots=True)
class SimulatorSettings:
    """Each field is the flag of the same name. Speeds and faults may change while it runs."""

    prefill_tokens_per_second: float = 0.0
    decode_step_seconds: float = 0.0
    decode_seconds_per_request: float = 0.0
    page_size: int = 16
    max_total_tokens: int = 1_024_000
    default_max_new_tokens: int = 128
    mean_reply_tokens: int | None = None
    vocab_size: int | None = None
    num_layers: int = 4
    num_experts: int = 64
    experts_per_token: int = 2
    indexer_layers: int = 3
    indexer_topk: int = 5
    hidden_size: int = 8
    decode_repeats_prompt_rows: bool = False
    output_store_dir: str | Path | None = None
    dp_size: int = 1
    load_balance_method: Literal["round_robin", "follow_bootstrap_room"] = "round_robin"
    is_embedding: bool = False
    lora_paths: list[str] = field(default_factory=list)
    kv_events: bool = False
    faults: list[Fault] = field(default_factory=list)

    def step_seconds(self, running: int) -> float:
        return self.decode_step_seconds + running * self.decode_seconds_per_request
