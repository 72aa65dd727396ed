"""The peers' wire format, version 1.

Releases meet during an upgrade. So each `KIND`, tag, method name and field name stays as it is, as
does the order of an event's fields. Only add, and give a new field a default.
"""

import time
from enum import StrEnum
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Raw, Struct

from tokenway_pipeline.fleet import Role, Worker

# A replica that is cut off for longer than this can bring a removed worker back.
_REMOVALS_KEPT_MICROSECONDS = 7 * 86_400 * 10**6


def microseconds() -> int:
    return time.time_ns() // 1000


def target_name(worker: Worker) -> str:
    return f"{worker.url.rstrip('/')}#{worker.dp_rank or 0}"


class Envelope(Struct):
    sender: str
    to: str  # the beginning of the receivers' names
    kind: str
    body: Raw


class Message(Struct, omit_defaults=True):
    KIND: ClassVar[str]


# Who is there.


class Hello(Message):
    KIND = "Hello"


class Welcome(Message):
    KIND = "Welcome"
    peers: dict[str, int]


class Heartbeat(Message):
    KIND = "Alive"


class Gone(Message):
    """Spares everyone the wait for it to expire."""

    KIND = "Gone"
    peer: str


class Reconnected(Message):
    KIND = "Reconnected"
    seconds_away: float


class Started(Message):
    """From a process to its parent."""

    KIND = "Started"
    problem: str | None = None


class Reloaded(Message):
    """From a parent to its processes. It holds keys, so it must never go to another router."""

    KIND = "Reloaded"
    settings: bytes


# Remote calls.


class Method(StrEnum):
    ABORT = "abort"
    ABORT_ALL = "abort_all"
    INTERRUPT = "interrupt"
    CONTINUE = "continue"
    SETTLE = "settle"
    RESUME = "resume"
    FORGET_PREFIXES = "forget_prefixes"
    COPY_STATE = "ledger"
    AWAIT_WORKER = "reach"
    MOVE_REQUESTS = "move_requests"
    LIST_DRAINING = "draining"
    LIST_ROUTABLE = "routable"
    SEND_ESTIMATES = "teach"
    IS_READY = "ready"
    MODEL_NAMES = "model_names"
    IS_CUT_OFF = "is_cut_off"
    OWN_METRICS = "own_metrics"
    ALL_METRICS = "all_metrics"
    REPORT_TENANTS = "report_tenants"


class RpcRequest(Message):
    KIND = "Question"
    number: int
    name: str  # a Method, or one of a later release
    arguments: list[Any]


class RpcReply(Message):
    KIND = "Answer"
    number: int
    value: Any = None


# What the admin routes have set.


class WorkerEntry(Struct, omit_defaults=True):
    """Its JSON is the stored format, which every later release must read."""

    stamp: Annotated[int, Meta(ge=0, lt=2**62)]  # microseconds since 1970
    removed: bool = False
    url: str = ""  # as it was spelled
    worker_type: Role = Role.REGULAR
    bootstrap_port: int | None = None
    has_api_key: bool = False
    api_key: str | None = None  # goes from peer to peer, and is never stored

    @property
    def rank(self) -> tuple[int, bool, bool]:
        return self.stamp, self.removed, self.api_key is not None

    @property
    def lacks_api_key(self) -> bool:
        return self.has_api_key and self.api_key is None

    @property
    def has_lapsed(self) -> bool:
        return self.removed and self.stamp < microseconds() - _REMOVALS_KEPT_MICROSECONDS


class StateUpdate(Message):
    KIND = "Entries"
    workers: dict[str, WorkerEntry] = {}
    pause: tuple[int, bool] = (0, False)  # its stamp, and whether it holds
    weight_versions: dict[str, str] = {}  # by model, as required with that entry of the pause


class Checksum(Message):
    KIND = "Checksum"
    value: int


# The tenants' limits.


class TenantUse(Struct, array_like=True):
    """The first three are the sender's own. They are totals, so that a loss heals."""

    open: int  # requests
    held: int  # tokens, for their output
    spent: int  # tokens, since the sender started
    debt: float  # tokens, of all peers, as the sender has it


class TenantReport(Message):
    KIND = "Tenants"
    uses: dict[str, TenantUse] = {}  # by name
    has_every_tenant: bool = False


# Routing.


class PrefillQueued(Struct, tag="charged", array_like=True):
    target: str
    number: int
    tokens: int


class PrefillEnded(Struct, tag="discharged", array_like=True):
    number: int
    at_first_token: bool


class PrefixCached(Struct, tag="cached", array_like=True):
    target: str
    blocks: list[int]


class KeyAssigned(Struct, tag="assigned", array_like=True):
    """A routing key was used."""

    target: str
    digest: bytes
    moves: int


Event = PrefillQueued | PrefillEnded | PrefixCached | KeyAssigned


class RoutingUpdate(Message):
    KIND = "News"
    events: list[Event] = []
    # By target: the sender's requests and their prompts' tokens. Totals, so that a loss heals.
    loads: dict[str, tuple[int, int]] = {}
    has_every_load: bool = False


class Estimates(Message):
    """One worker's, for a peer that catches up."""

    KIND = "Estimates"
    target: str
    blocks: dict[int, int]  # as in CacheModel
    queued_tokens: int
