"""A registered worker."""

from dataclasses import dataclass

from tokenway.backends.adapter import Adapter, Description
from tokenway_pipeline.fleet import Worker


@dataclass(slots=True, eq=False)
class Member:
    """The router's side of a worker. The pipeline sees only `worker`."""

    worker: Worker
    adapter: Adapter
    given_bootstrap_port: int | None
    description: Description | None = None
    problem: str | None = "not reached yet"  # why it is not routable
