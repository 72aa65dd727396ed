"""What sessions keep in the store, and under which keys.

A session has one log: its `Header`, and then a `Turn` for each reply. Its tensors are large, and
no turn needs them, so they have a log of their own. One more log lists the sessions that expire
on each day.

A record is one byte, the format's version, and then MessagePack. Packed numbers are little-endian.
"""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

import msgspec

from tokenway_pipeline.base.records import Record
from tokenway_pipeline.base.tenants import DEFAULT_TENANT
from tokenway_pipeline.ports.store import StoreError

ID_BYTES = 4
DAY_SECONDS = 86_400
_FORMAT = b"\x01"


def session_key(session_id: str) -> str:
    return f"session:{session_id}"


def rows_key(nonce: str) -> str:
    return f"session-rows:{nonce}"


def index_key(day: int) -> str:
    return f"session-index:{day}"


class Reason(StrEnum):
    """Why a turn begins a trajectory, and continues none. docs/sessions.md explains each."""

    FIRST = "first"
    RETRY = "retry"
    NEW_CONVERSATION = "new_conversation"
    HISTORY_CHANGED = "history_changed"
    REPLY_CHANGED = "reply_changed"
    TOOLS_CHANGED = "tools_changed"
    SETTINGS_CHANGED = "settings_changed"
    MODEL_CHANGED = "model_changed"
    REWRITTEN = "rewritten"
    NO_BRIDGE = "no_bridge"


class Header(Record, tag="header"):
    id: str
    nonce: str  # tells it from an earlier session with the same id
    created: float
    expires: float
    model: str | None
    sampling_params: str  # as JSON, like `metadata`
    metadata: str
    tensors: Sequence[str]  # the names of those that each turn asks for
    keep_reasoning: bool
    max_seq_len: int | None
    tenant: str | None = None  # Without one, the first turn decides whose it is.


class Setup(Record):
    """What shapes a prompt beside its messages. A trajectory has one."""

    model: str
    lora: str | None
    tools: bytes  # a digest, like `settings`
    settings: bytes


class Root(Record):
    reason: Reason
    detail: str = ""
    follows: str | None = None  # the turn that the request echoed last, and could not continue


class Call(Record):
    id: str
    name: str


class Said(Record):
    """What is needed of a reply to know it again, and to render what follows it."""

    digest: bytes  # of the messages up to and with this one
    reasoning: bytes  # a digest, or empty
    calls: Sequence[Call]


class Span(Record):
    version: str
    start: int
    end: int


class Turn(Record, tag="turn"):
    """One reply. It holds only the tokens that are new since its parent."""

    id: str
    nonce: str  # its session's
    reply_id: str
    created: float
    parent: str | None
    root: Root | None  # set where `parent` is not
    setup: Setup
    asked: bytes  # a digest of the request's messages
    said: Said
    kept: int  # how many tokens of its parent's trajectory come before its own
    prompt: bytes  # ids, like `output`
    output: bytes
    logprobs: bytes  # a double for each id of the output
    versions: Sequence[Span]  # counted in the output
    finish_reason: str
    cached_tokens: int
    rows_bytes: int  # what its tensors take in the store
    tenant: str = DEFAULT_TENANT.name

    @property
    def start(self) -> int:
        """Of its output, in its trajectory."""
        return self.kept + len(self.prompt) // ID_BYTES

    @property
    def end(self) -> int:
        return self.start + len(self.output) // ID_BYTES


class Tensor(Record):
    dtype: str  # as NumPy spells it: the narrowest that holds these numbers
    shape: Sequence[int]
    data: bytes


class TurnRows(Record):
    """From the last token of the turn's parent, or the first of all, to the turn's last but one."""

    turn: str
    tensors: Mapping[str, Tensor]


class Listing(Record):
    """In the index. The second one with a nonce says that the session was deleted."""

    id: str
    nonce: str
    created: float
    expires: float
    is_open: bool = True


def pack(record: Record) -> bytes:
    return _FORMAT + msgspec.msgpack.encode(record)


def unpack(data: bytes, kind: Any) -> Any:
    if data[:1] != _FORMAT:
        raise StoreError(f"a session's record has format {data[0]}, which a later release wrote")
    return msgspec.msgpack.decode(memoryview(data)[1:], type=kind)
