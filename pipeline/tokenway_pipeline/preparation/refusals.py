"""Refuses, by name, what no worker of a pool can do."""

from collections.abc import Mapping

from tokenway_pipeline.errors import FieldError
from tokenway_pipeline.features import Feature
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.preparation.prepared import (
    Route,
)


def refuse_wrong_task(route: Route, pool: Pool, *, relays: bool) -> None:
    """An engine answers with nonsense, or fails all its requests, when given the other task."""
    embeds = route is Route.EMBEDDINGS
    for worker in pool.workers:
        if worker.relays is relays and worker.profile.embeds is embeds:
            return
    if not pool.workers:  # They left meanwhile, which is for selection to report.
        return
    cause = f"{pool.name!r} is served as an embedding model, which only takes /v1/embeddings"
    if embeds:
        cause = f"{pool.name!r} is served as a generation model, which makes no embeddings"
    raise FieldError("model", cause, code="unsupported_parameter")


def refuse_unmet_needs(needs: Mapping[str, Feature], pool: Pool, *, relays: bool) -> None:
    for field, feature in needs.items():
        if not any(w.relays == relays and feature in w.profile.features for w in pool.workers):
            cause = f"no worker of this fleet can honour it; that takes {feature.value}"
            raise FieldError(field, cause, code="unsupported_parameter")
    # Half a pair is a 503 for selection to report, and no fault of these fields.
    if needs and pool.can_serve((), relays=relays) and not pool.can_serve(needs.values(), relays):
        raise no_one_can_honour(needs)


def no_one_can_honour(needs: Mapping[str, Feature]) -> FieldError:
    cause = "no one worker, or pair of workers, can honour this"
    return FieldError(", ".join(needs), cause, code="unsupported_parameter")
