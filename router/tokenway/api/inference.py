"""What happens around the pipeline for each request, whichever door it came in by."""

import logging
from time import perf_counter
from typing import TypeVar

from tokenway.api.exchanges import Exchange, OpenExchanges
from tokenway.observability.metrics import Metrics, RouteObserver
from tokenway.observability.request_ids import request_id
from tokenway_pipeline.errors import TokenwayError, WorkerError
from tokenway_pipeline.preparation.prepared import Request, Route
from tokenway_pipeline.run import Pipeline

logger = logging.getLogger(__name__)

Response = TypeVar("Response")
_CLIENT_HUNG_UP = 499


class InferenceRoute:
    def __init__(
        self, route: Route, pipeline: Pipeline, metrics: Metrics, exchanges: OpenExchanges
    ) -> None:
        self._route = route
        self._pipeline = pipeline
        self._observer = RouteObserver(metrics, route.value)
        self._exchanges = exchanges

    async def answer(self, client: Exchange[Response]) -> Response:
        """Cancel this call when the client hangs up."""
        self._exchanges.clients.add(client)
        client.identify(request_id(client.headers))
        status = _CLIENT_HUNG_UP
        try:
            error = await self._run(client)
            response = await client.respond(error)
            status = client.status if error is None else error.status
            return response
        finally:
            self._exchanges.clients.remove(client)
            self._observer.finished(status)

    async def _run(self, client: Exchange[Response]) -> TokenwayError | None:
        arrived = perf_counter()
        if self._exchanges.draining:
            return TokenwayError(503, "the router is shutting down", code="shutting_down")
        try:
            request = Request(self._route, await client.read(), client.headers, arrived)
            await self._pipeline.run(request, client, self._observer)
        except TokenwayError as error:
            if isinstance(error, WorkerError) and error.status >= 500:
                # Without its message, in which a worker can quote the prompt.
                urls = ", ".join(error.worker_urls) or "a worker"
                logger.warning("%s failed with status %d on %s", self._route, error.status, urls)
            return error
        except Exception:
            logger.exception("%s failed", self._route)
            return TokenwayError(500, "the router failed; its log has the cause")
        return None
