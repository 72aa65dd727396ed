"""Sets up a process that will route: its logs, its descriptors and its garbage collector."""

import gc
import os
import resource
from contextlib import suppress

from tokenway.config import RouterConfig
from tokenway.observability.logs import configure_logging


def set_up_process(config: RouterConfig) -> None:
    configure_logging(config.log_level, as_json=config.log_json)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Each request takes a descriptor, or three on a pair of HTTP workers.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 2**20, most))
    # Requests make many short-lived containers and few cycles, so collect rarely.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
