"""What a peer tells the others about the requests that it has placed."""

from msgspec import Struct

from tokenway.sharing.mesh import Message
from tokenway_pipeline.fleet import Worker


class Charged(Struct, tag="charged", array_like=True):
    """A prompt has joined a worker's prefill queue."""

    target: str
    number: int
    tokens: int


class Discharged(Struct, tag="discharged", array_like=True):
    number: int
    at_first_token: bool


class Cached(Struct, tag="cached", array_like=True):
    target: str
    blocks: list[int]


class Assigned(Struct, tag="assigned", array_like=True):
    """A routing key was used."""

    target: str
    digest: bytes
    moves: int


Event = Charged | Discharged | Cached | Assigned


class News(Message):
    events: list[Event] = []  # noqa: RUF012 - msgspec copies it
    # By target: the sender's requests and their prompts' tokens. Totals, so that a loss heals.
    loads: dict[str, tuple[int, int]] = {}  # noqa: RUF012
    has_every_load: bool = False


def target_name(worker: Worker) -> str:
    return f"{worker.url.rstrip('/')}#{worker.dp_rank or 0}"
