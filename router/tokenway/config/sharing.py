"""How many processes serve, and where replicas meet."""

import re
from dataclasses import dataclass

from tokenway.options import ConfigError, bounded, option

SHARING = "Processes and replicas"
_DEFAULT_NAMESPACE = "default"


@dataclass
class SharingFlags:
    processes: int = option(1, SHARING, "how many serve the port", type=bounded(int, 1, 256))
    state_url: str | None = option(
        None,
        SHARING,
        "the Valkey or Redis through which replicas share their state",
        secret=True,
        metavar="URL",
    )
    state_namespace: str = option(
        _DEFAULT_NAMESPACE, SHARING, "keeps fleets apart in one store", metavar="NAME"
    )

    def check(self) -> None:
        if self.processes < 1:
            raise ConfigError("--processes must be at least 1")
        if not re.fullmatch(r"[\w./-]{1,128}", self.state_namespace, re.ASCII):
            raise ConfigError("--state-namespace takes 1 to 128 letters, digits, or any of _ . / -")
        if self.state_namespace != _DEFAULT_NAMESPACE and not self.state_url:
            raise ConfigError("--state-namespace needs --state-url")
