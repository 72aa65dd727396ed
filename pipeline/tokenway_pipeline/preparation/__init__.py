"""Stage 1: check the request, fill in its defaults, and make its tokens."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from tokenway_pipeline.errors import FieldError, NoWorkerError, TokenwayError
from tokenway_pipeline.fleet import Fleet, Pool
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.generate import prepare_generate
from tokenway_pipeline.preparation.openai import prepare_chat, prepare_completion
from tokenway_pipeline.preparation.parsing import parse_object, validate
from tokenway_pipeline.preparation.prepared import Prepared, Request, Route
from tokenway_pipeline.protocols.common import Body
from tokenway_pipeline.protocols.generate import GenerateRequest
from tokenway_pipeline.protocols.openai import ChatRequest, CompletionRequest
from tokenway_pipeline.tokenizer import Tokenizer

_ROUTES: Mapping[Route, tuple[type[Body], Callable[[Any, Pool, Audit], Prepared]]] = {
    Route.GENERATE: (GenerateRequest, prepare_generate),
    Route.CHAT: (ChatRequest, prepare_chat),
    Route.COMPLETIONS: (CompletionRequest, prepare_completion),
}


async def prepare(request: Request, fleet: Fleet) -> Prepared:
    pools = fleet.pools
    if len(request.body) <= Tokenizer.QUICK_CHARS:
        return _prepare(request, pools)
    # A long prompt would hold up every other client's tokens.
    return await asyncio.to_thread(_prepare, request, pools)


def _prepare(request: Request, pools: Mapping[str, Pool]) -> Prepared:
    schema, prepare_route = _ROUTES[request.route]
    fields = parse_object(request.body)
    body = validate(schema, fields)
    pool = find_pool(pools, fields.get("model"))
    audit = Audit()
    audit.review_extras(body)
    # Before the prompt is read, since one of these fields may stand in for it.
    _refuse_unmet_needs(audit, pool)
    prepared = prepare_route(body, pool, audit)
    _refuse_unmet_needs(audit, pool)
    return prepared


def find_pool(pools: Mapping[str, Pool], name: str | None) -> Pool:
    """A fleet with one model takes any name."""
    if len(pools) == 1:
        return next(iter(pools.values()))
    if not pools:
        raise NoWorkerError("no worker is ready")
    if name is not None and name in pools:
        return pools[name]
    known = ", ".join(sorted(pools))
    if not name:
        raise FieldError("model", f"is required, since several are served: {known}")
    raise TokenwayError(
        404,
        f"model: {name!r} is not served; these are: {known}",
        param="model",
        code="model_not_found",
    )


def _refuse_unmet_needs(audit: Audit, pool: Pool) -> None:
    for field, feature in audit.needs.items():
        if not any(feature in worker.profile.features for worker in pool.workers):
            raise FieldError(
                field,
                f"no worker of this fleet can honour it; that takes {feature.value}",
                code="unsupported_parameter",
            )
