"""Where a request's samples are headed."""

from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.model import Model
from tokenway_pipeline.preparation.loras import Loras
from tokenway_pipeline.records import Record


class Target(Record):
    pool: Pool
    model: Model
    routing_key: str | None
    loras: Loras = ()
