"""What happens around the pipeline for each request, whichever door it came in by."""

import asyncio
import logging
from collections.abc import Mapping
from time import perf_counter
from typing import Any, Protocol, TypeVar

from tokenway.api.uploads import Uploads
from tokenway.config.reliability import ClientLimits
from tokenway.descriptors import is_crowded
from tokenway.observability.exporting import Tracing
from tokenway.observability.logs import REQUEST_LOGGER, describe_usage, request_id
from tokenway.observability.metrics import Metrics
from tokenway.observability.observer import RouteObserver, RouteObservers
from tokenway_pipeline.base.errors import LimitError, TokenwayError, WorkerError
from tokenway_pipeline.base.settings import RequestSettings
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.dialects.dialect import Dialect
from tokenway_pipeline.ports.client import Client
from tokenway_pipeline.preparation.prepared import Request
from tokenway_pipeline.run import Pipeline
from tokenway_pipeline.traffic.usage import Usage

Response_co = TypeVar("Response_co", covariant=True)


class Exchange(Client, Protocol[Response_co]):
    """One request and the way back, as a door presents them."""

    @property
    def dialect(self) -> Dialect[Any]: ...

    headers: Mapping[str, str]  # the request's, looked up without regard to case
    status: int  # the reply's, in HTTP's numbers, unless it ends in an error

    def identify(self, request_id: str) -> None:
        """Put this id in the reply's headers."""

    async def read(self, uploads: Uploads) -> bytes:
        """The request's body. Raises a `TokenwayError` if it cannot be had."""

    def comment_if_idle(self) -> None:
        """Called twice in each keep-alive period."""

    async def respond(self, error: TokenwayError | None) -> Response_co:
        """End the exchange. A failure is returned in the door's own form, not raised."""


class OpenExchanges:
    def __init__(self, limits: ClientLimits) -> None:
        self.uploads = Uploads(limits)
        self.clients: set[Exchange[object]] = set()
        self.draining = False

    async def keep_alive(self, seconds: float) -> None:
        """One timer for all streams. A proxy closes a connection on which nothing moves."""
        while True:
            await asyncio.sleep(seconds / 2)
            for client in self.clients:
                client.comment_if_idle()

    async def watch_uploads(self) -> None:
        await self.uploads.watch(lambda: self.draining, is_crowded)

    async def until_closed(self) -> None:
        while self.clients:
            await asyncio.sleep(0.02)


logger = logging.getLogger(__name__)
request_logger = logging.getLogger(REQUEST_LOGGER)

Response = TypeVar("Response")
_CLIENT_HUNG_UP = 499


class InferenceRoute:
    def __init__(
        self,
        path: str,
        pipeline: Pipeline,
        metrics: Metrics,
        exchanges: OpenExchanges,
        tracing: Tracing | None,
        settings: RequestSettings,
    ) -> None:
        self._route = path
        self._pipeline = pipeline
        self._observers = RouteObservers(metrics, path)
        self._exchanges = exchanges
        self._tracing = tracing
        self._settings = settings

    async def answer(self, client: Exchange[Response], tenant: Tenant) -> Response:
        """Cancel this call when the client hangs up."""
        arrived, log_id, usage = perf_counter(), request_id(client.headers), Usage()
        observer = self._observers[tenant.name]
        if self._tracing is not None:
            observer = self._tracing(self._route, tenant.name, log_id, client.headers)
        client.identify(log_id)
        self._exchanges.clients.add(client)
        status = _CLIENT_HUNG_UP
        try:
            error = await self._run(client, tenant, observer, arrived, log_id, usage)
            if usage.prompt_tokens:  # A slow reader must not keep the prompt in memory.
                usage.jobs = ()
            response = await client.respond(error)
            status = client.status if error is None else error.status
            return response
        finally:
            self._exchanges.clients.remove(client)
            seconds = perf_counter() - arrived
            observer.finished(status, seconds)
            if request_logger.isEnabledFor(logging.INFO):
                fields = {"route": self._route, "status": status, "seconds": round(seconds, 6)}
                fields |= {"request_id": log_id, "trace_id": observer.trace_id}
                fields["usage"] = describe_usage(tenant, usage)
                request_logger.info("%s %d in %.3f s", self._route, status, seconds, extra=fields)

    async def _run(
        self,
        client: Exchange[Response],
        tenant: Tenant,
        observer: RouteObserver,
        arrived: float,
        log_id: str,
        usage: Usage,
    ) -> TokenwayError | None:
        if self._exchanges.draining:
            return TokenwayError(503, "the router is shutting down", code="shutting_down")
        try:
            body = await client.read(self._exchanges.uploads)
            request = Request(
                client.dialect,
                body,
                client.headers,
                arrived,
                log_id,
                self._settings,
                tenant,
                usage=usage,
            )
            await self._pipeline.run(request, client, observer)
        except TokenwayError as error:
            if isinstance(error, WorkerError) and error.status >= 500:
                # Without its message, in which a worker can quote the prompt.
                urls = ", ".join(error.worker_urls) or "a worker"
                message, fields = "%s failed with status %d on %s", {"request_id": log_id}
                logger.warning(message, self._route, error.status, urls, extra=fields)
            elif error.status == 429 and not isinstance(error, WorkerError):
                observer.refused(error.limit if isinstance(error, LimitError) else error.code)
            return error
        except Exception:
            logger.exception("%s failed", self._route, extra={"request_id": log_id})
            return TokenwayError(500, "the router failed; its log has the cause")
        return None
