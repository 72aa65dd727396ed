"""The teams that share a fleet, as the pipeline sees them. Their keys stay with the router."""

import re
from typing import Literal

from tokenway_pipeline.base.records import Record

Priority = Literal["high", "normal", "low"]

# A name goes as it is into metric labels, log lines and the store's keys.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
NAME_RULE = (
    "a tenant's name has up to 64 ASCII letters, digits and `_.@-`, "
    "and begins with a letter or a digit"
)


class Tenant(Record):
    """A reload makes new records, so whatever is counted for a tenant is kept under its name."""

    name: str
    priority: Priority = "normal"
    weight: float = 1.0
    models: frozenset[str] | None = None  # None allows all
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
    # From a trusted header. Such a request counts as `default`'s, so that `name` is always one
    # that the operator gave.
    unlisted_name: str | None = None

    @property
    def owner(self) -> str:
        """Whose stored responses, sessions and cache its requests use."""
        return self.unlisted_name or self.name


DEFAULT_TENANT = Tenant("default")
