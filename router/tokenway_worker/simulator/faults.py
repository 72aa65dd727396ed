"""The ways in which a simulator can be told to go wrong."""

from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from tokenway_worker.job import RowKind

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
