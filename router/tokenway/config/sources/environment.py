"""Settings from the environment."""

import os
import re
from collections.abc import Iterator

from tokenway.config.sources.given import Given

ROUTER_PREFIX, WORKER_PREFIX = "TOKENWAY_", "TOKENWAY_WORKER_"

# Kubernetes describes each Service in variables that start with its name, which can be ours.
_SERVICE_LINK = re.compile(
    r"\w+_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)=.*"
    r"|\w+_PORT=(tcp|udp|sctp)://.*"
)
_TESTS_PREFIX = "TOKENWAY_TESTS_"


def read_environment(prefix: str) -> Iterator[Given]:
    for variable, text in sorted(os.environ.items()):
        is_ours = variable.startswith(prefix) and not variable.startswith(_TESTS_PREFIX)
        if is_ours and not _SERVICE_LINK.fullmatch(f"{variable}={text}"):
            yield Given(variable, text, prefix)
