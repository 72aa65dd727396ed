"""Where a request's samples are headed."""

from dataclasses import dataclass

from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.model import Model


@dataclass(frozen=True, slots=True)
class Target:
    pool: Pool
    model: Model
    routing_key: str | None
