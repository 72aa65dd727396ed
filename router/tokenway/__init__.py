"""The Tokenway router: the process around the pipeline.

`Policy`, `Query` and `Worker` are what a routing policy of one's own is written with. The other
public modules are `launch_router` and `v1`. All else is internal, as docs/architecture.md says.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenway_pipeline.fleet import Worker
    from tokenway_pipeline.selection.policies import Policy
    from tokenway_pipeline.selection.query import Query

__all__ = ["Policy", "Query", "Worker"]


def __getattr__(name: str) -> object:
    """On demand, so that a command which routes nothing does not load the pipeline."""
    if name not in __all__:
        raise AttributeError(f"module 'tokenway' has no attribute {name!r}")
    return getattr(import_module("tokenway_pipeline.selection.policies"), name)
