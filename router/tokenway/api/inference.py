"""The routes that run the pipeline."""

import asyncio
import logging
from time import perf_counter

from aiohttp import web

from tokenway.api.http_client import HttpClient
from tokenway.api.responses import as_client_error
from tokenway.observability.metrics import Metrics, RouteObserver
from tokenway_pipeline.errors import WorkerError
from tokenway_pipeline.preparation.prepared import Request, Route
from tokenway_pipeline.run import Pipeline

logger = logging.getLogger(__name__)

_CLIENT_HUNG_UP = 499


class InferenceRoute:
    def __init__(self, route: Route, pipeline: Pipeline, metrics: Metrics) -> None:
        self._route = route
        self._pipeline = pipeline
        self._observer = RouteObserver(metrics, route.value)

    async def handle(self, request: web.Request) -> web.StreamResponse:
        arrived = perf_counter()
        client = HttpClient(request)
        error = None
        try:
            # Read as JSON whatever the content type says, since `curl -d` calls it a form.
            incoming = Request(self._route, await request.read(), arrived)
            await self._pipeline.run(incoming, client, self._observer)
        except asyncio.CancelledError:
            self._observer.finished(_CLIENT_HUNG_UP)
            raise
        except Exception as failure:
            error = as_client_error(failure, request)
            if isinstance(error, WorkerError) and error.status >= 500:
                logger.warning("%s: %s", self._route.value, error.message)
        self._observer.finished(200 if error is None else error.status)
        return client.response(error)
