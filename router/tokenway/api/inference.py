"""The routes that run the pipeline."""

import logging
from time import perf_counter

from aiohttp import web

from tokenway.api.exchanges import OpenExchanges
from tokenway.api.http_client import HttpClient
from tokenway.api.responses import as_client_error
from tokenway.observability.metrics import Metrics, RouteObserver
from tokenway_pipeline.errors import TokenwayError, WorkerError
from tokenway_pipeline.preparation.prepared import Request, Route
from tokenway_pipeline.run import Pipeline

logger = logging.getLogger(__name__)

_CLIENT_HUNG_UP = 499


class InferenceRoute:
    def __init__(
        self, route: Route, pipeline: Pipeline, metrics: Metrics, exchanges: OpenExchanges
    ) -> None:
        self._route = route
        self._pipeline = pipeline
        self._observer = RouteObserver(metrics, route.value)
        self._exchanges = exchanges

    async def handle(self, request: web.Request) -> web.StreamResponse:
        client = HttpClient(request)
        self._exchanges.clients.add(client)
        status = _CLIENT_HUNG_UP
        try:
            error = await self._run(request, client)
            response = await client.respond(error)
            status = response.status if error is None else error.status
            return response
        finally:
            self._exchanges.clients.remove(client)
            self._observer.finished(status)

    async def _run(self, request: web.Request, client: HttpClient) -> TokenwayError | None:
        arrived = perf_counter()
        if self._exchanges.draining:
            return TokenwayError(503, "the router is shutting down", code="shutting_down")
        try:
            # Read as JSON whatever the content type says, since `curl -d` calls it a form.
            incoming = Request(self._route, await request.read(), request.headers, arrived)
            await self._pipeline.run(incoming, client, self._observer)
        except Exception as failure:
            error = as_client_error(failure, request)
            if isinstance(error, WorkerError) and error.status >= 500:
                # Without its message, in which a worker can quote the prompt.
                urls = ", ".join(error.worker_urls) or "a worker"
                logger.warning("%s failed with status %d on %s", self._route, error.status, urls)
            return error
        return None
