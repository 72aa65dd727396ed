"""Tells a client that asks which worker served it, and why."""

import json

from tokenway_pipeline.fleet import Role
from tokenway_pipeline.selection.placement import Pick, Placement

EXPLAIN_HEADER = "X-Tokenway-Explain"
ROUTE_HEADER = "X-Tokenway-Route"


def explain(placement: Placement) -> dict[str, str]:
    """A header that holds JSON, which is ASCII whatever a worker or a policy is called."""
    legs = [_describe(pick) for pick in placement.picks]
    legs[0]["held_ms"] = round(placement.held_seconds * 1000)
    return {ROUTE_HEADER: json.dumps(legs)}


def _describe(pick: Pick) -> dict[str, object]:
    worker, booking = pick.worker, pick.booking
    facts: dict[str, object] = {
        "worker": worker.url,
        "dp_rank": worker.dp_rank,
        "role": worker.role,
        "policy": pick.policy,
        "candidates": pick.candidates,
        "requests": pick.requests,
    }
    if booking and worker.role is not Role.DECODE:
        facts |= {"cached_tokens": booking.cached, "queued_tokens": round(booking.queued)}
    return facts
