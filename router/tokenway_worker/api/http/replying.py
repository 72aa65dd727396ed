"""Runs a body on the worker and writes the reply or the error, whole or as events."""

import logging
import os
from collections.abc import Iterable
from contextlib import ExitStack, aclosing, suppress
from http import HTTPStatus
from typing import Any, Protocol

import msgspec
from aiohttp import web
from grpc import StatusCode

from tokenway_worker.api.http.bodies import GenerateBody, split
from tokenway_worker.api.http.jobs import make_job
from tokenway_worker.api.http.samples import Sample, SampleFailure, Step, all_steps
from tokenway_worker.core.worker import Worker
from tokenway_worker.errors import RefusalError, RequestError, SimulatedCrash, SimulatedTruncation

logger = logging.getLogger(__name__)


class Shape(Protocol):
    def whole(self, steps: list[Step]) -> Any: ...


class StreamShape(Shape, Protocol):
    headers_come_first: bool
    """Otherwise they wait for the first event, and a failure until then has its own status."""

    def events(self, step: Step) -> Iterable[Any]: ...

    def closing_events(self, samples: list[Sample]) -> Iterable[Any]: ...

    def failure_event(self, sample: Sample, error: RequestError) -> Any: ...


class Replier:
    def __init__(self, worker: Worker) -> None:
        self.open_ids: set[str] = set()
        self._worker = worker

    async def reply(
        self, request: web.Request, body: GenerateBody, shape: StreamShape
    ) -> web.StreamResponse:
        if not body.stream:
            return await self.whole(request, body, shape)
        with ExitStack() as stack:
            return await _stream(request, self._start(body, stack), shape)

    async def whole(
        self, request: web.Request, body: GenerateBody, shape: Shape
    ) -> web.StreamResponse:
        with ExitStack() as stack:
            ends = []
            async with aclosing(all_steps(self._start(body, stack))) as steps:
                async for step in steps:
                    if isinstance(step, SampleFailure):
                        _raise_unless_truncation(step)
                        return await _broken_reply(request)
                    ends.append(step)
            return json_response(shape.whole(sorted(ends, key=lambda end: end.sample.index)))

    def _start(self, body: GenerateBody, stack: ExitStack) -> list[Sample]:
        worker, samples = self._worker, []
        tokenizer = worker.engine.card.tokenizer
        for index, spec in enumerate(split(body, tokenizer)):
            logger.debug("request %s", spec.id)
            if spec.id in self.open_ids:
                raise RefusalError("rid", f"{spec.id} is in use")
            generation = stack.enter_context(worker.generate(make_job(spec, worker)))
            self.open_ids.add(spec.id)
            stack.callback(self.open_ids.remove, spec.id)
            samples.append(Sample(index, spec, generation, tokenizer))
        return samples


def json_response(document: Any, status: int = 200) -> web.Response:
    body = msgspec.json.encode(document)
    return web.Response(body=body, status=status, content_type="application/json")


def event_stream(*documents: Any) -> web.Response:
    """A stream that is over at once."""
    return web.Response(body=_events(documents) + _DONE, content_type="text/event-stream")


_DONE = b"data: [DONE]\n\n"


def _events(documents: Iterable[Any]) -> bytes:
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(document) for document in documents])


async def _stream(
    request: web.Request, samples: list[Sample], shape: StreamShape
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    with suppress(ConnectionError):
        if shape.headers_come_first:
            await response.prepare(request)
        async with aclosing(all_steps(samples)) as steps:
            async for step in steps:
                sample = step.sample
                try:
                    if isinstance(step, SampleFailure):
                        _raise_unless_truncation(step)
                        return response
                    events = _events(shape.events(step))
                except RequestError as error:
                    if not response.prepared:
                        raise
                    await response.write(_events([shape.failure_event(sample, error)]) + _DONE)
                    return response
                await response.prepare(request)
                await response.write(events)
        await response.write(_events(shape.closing_events(samples)) + _DONE)
    return response


def _raise_unless_truncation(failure: SampleFailure) -> None:
    if isinstance(failure.error, SimulatedCrash):
        logger.warning("exiting on purpose during request %s", failure.sample.job.id)
        os._exit(1)
    if not isinstance(failure.error, SimulatedTruncation):
        raise failure.error
    logger.info("request %s is cut short on purpose", failure.sample.job.id)


async def _broken_reply(request: web.Request) -> web.StreamResponse:
    """A 200 whose connection closes before the length that it promised."""
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    response.content_length = 2
    response.force_close()
    await response.prepare(request)
    await response.write(b"{")
    return response


_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


def status_of(error: RequestError) -> int:
    return _STATUSES.get(error.code, 500)


def error_object(error: RequestError) -> dict[str, Any]:
    status = status_of(error)
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {"object": "error", "message": str(error), "type": kind, "param": None, "code": status}
