"""`/v1/tokenize` and `/v1/detokenize`: answered here, or by an HTTP worker."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler

from tokenway.api.responses import json_response
from tokenway.api.warnings import warning_headers
from tokenway.observability.logs import REQUEST_ID_HEADER, request_id
from tokenway_pipeline.fleet import LiveFleet
from tokenway_pipeline.preparation.prepared import Route
from tokenway_pipeline.tokenizing import LOCAL_ROUTES, answer_locally


def local_first(route: Route, fleet: LiveFleet, relay: Handler) -> Handler:
    if route not in LOCAL_ROUTES:
        return relay

    async def handle(request: web.Request) -> web.StreamResponse:
        answer = await asyncio.to_thread(answer_locally, route, await request.read(), fleet.catalog)
        if answer is None:
            return await relay(request)
        headers = warning_headers(route.value, answer.warnings)
        headers[REQUEST_ID_HEADER] = request_id(request.headers)
        return json_response(answer.body, headers=headers)

    return handle
