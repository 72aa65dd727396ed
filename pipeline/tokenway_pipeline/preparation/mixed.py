"""Chooses between tokens and the client's own body, in a pool with both kinds of worker."""

from collections.abc import Callable

from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.preparation.prepared import (
    Prepared,
    Relay,
    Sample,
)
from tokenway_pipeline.records import replace


def either_way(prepared: Prepared, as_relay: Callable[[], Prepared], pool: Pool) -> Prepared:
    """The policy chooses among all workers where both kinds do equally well."""
    try:
        relayed = as_relay()
    except FieldError:
        return prepared
    sample, relay = prepared.jobs[0], relayed.jobs[0]
    if pool.can_serve(relay.needs.values(), relays=True, healthy=True) and (
        prepared.warnings or not pool.can_serve(sample.needs.values(), relays=False, healthy=True)
    ):
        return relayed
    if relayed.warnings:
        return prepared
    if len(prepared.jobs) == 1 and isinstance(sample, Sample) and isinstance(relay, Relay):
        twin = replace(relay, id=prepared.id, id_is_unused=False)
        return replace(prepared, jobs=[replace(sample, relay=twin)])
    return prepared
