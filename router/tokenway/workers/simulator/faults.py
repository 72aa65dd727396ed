"""The ways in which a simulator can be told to go wrong."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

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


class Fault(Struct, frozen=True, forbid_unknown_fields=True):
    """`refuse` answers with a status at once. The others strike after `after_tokens` tokens:

    `fail` ends the call with a status, `hang` goes silent until the request is aborted or
    cancelled, `truncate` ends the call as OK without `complete`, and `exit` ends the process.
    """

    kind: Literal["refuse", "fail", "hang", "truncate", "exit"]
    after_tokens: Annotated[int, Meta(ge=0)] = 0
    code: StatusName = "UNAVAILABLE"
    message: str = "simulated fault"
    role: Literal["prefill", "decode"] | None = None
    rate: Annotated[float, Meta(ge=0, le=1)] = 1.0

    def __post_init__(self) -> None:
        if self.kind == "refuse" and self.after_tokens:
            raise ValueError("after_tokens does not go with refuse; use fail")


def parse_fault(text: str) -> Fault:
    """Reads a flag's value, such as `fail,after_tokens=5,rate=0.1`. Raises ValueError."""
    kind, *assignments = text.split(",")
    fields = dict(assignment.partition("=")[::2] for assignment in assignments)
    try:
        return msgspec.convert({"kind": kind, **fields}, Fault, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
