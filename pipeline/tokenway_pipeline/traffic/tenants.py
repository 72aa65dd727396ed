"""The teams that share a fleet, as the pipeline sees them. Their keys stay with the router."""

from typing import Literal

from tokenway_pipeline.base.records import Record

Priority = Literal["high", "normal", "low"]


class Tenant(Record):
    """A reload makes new records, so whatever is counted for a tenant is kept under its name."""

    name: str
    priority: Priority = "normal"
    weight: float = 1.0
    models: frozenset[str] | None = None  # None allows all
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None


DEFAULT_TENANT = Tenant("default")
