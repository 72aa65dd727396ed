"""Where the two legs of a pair meet."""

import os

from tokenway_pipeline.engine import Bootstrap
from tokenway_pipeline.fleet import Worker

DEFAULT_BOOTSTRAP_PORT = 8998


def new_bootstrap(prefill: Worker) -> Bootstrap:
    """The room is from 1 to 2³¹ − 1, and its remainder names the rank, as the engine expects."""
    ranks = 1 if prefill.dp_rank is None else prefill.profile.dp_size
    # Not from `random`: trainers seed it, and two routers would then share their rooms.
    turn = 1 + int.from_bytes(os.urandom(8)) % (2**31 // ranks - 1)
    port = prefill.profile.bootstrap_port or DEFAULT_BOOTSTRAP_PORT
    return Bootstrap(prefill.host, port, turn * ranks + (prefill.dp_rank or 0))
