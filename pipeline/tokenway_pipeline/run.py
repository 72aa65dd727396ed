"""The five stages, in order. Start reading here."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from tokenway_pipeline.building import build
from tokenway_pipeline.dispatch import dispatch
from tokenway_pipeline.fleet import Fleet
from tokenway_pipeline.ports import Client, Observer
from tokenway_pipeline.preparation import prepare
from tokenway_pipeline.preparation.prepared import Request, Sample
from tokenway_pipeline.processing import process
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.selection import Selector
from tokenway_pipeline.stopwatch import Stopwatch


@dataclass(frozen=True, slots=True)
class Pipeline:
    fleet: Fleet
    selector: Selector

    async def run(self, request: Request, client: Client, observer: Observer) -> None:
        """Answer one request. Cancelling this call stops its work on every worker."""
        watch = Stopwatch(observer)
        prepared = await prepare(request, self.fleet)
        watch.lap("preparation")
        reply = Reply(prepared, request.arrived, client, observer)
        try:
            await _all([self._serve(sample, reply, observer) for sample in prepared.samples])
            reply.complete()
        finally:
            reply.count_tokens()

    async def _serve(self, sample: Sample, reply: Reply, observer: Observer) -> None:
        sink = process(sample, reply)
        watch = Stopwatch(observer)
        with await self.selector.select(sample) as placement:
            watch.lap("selection")
            call = build(sample, placement, stream=reply.is_stream)
            watch.lap("building")
            await dispatch(call, into=sink)
            watch.lap_dispatch(sink.seconds)


async def _all(samples: list[Coroutine[Any, Any, None]]) -> None:
    """Run them side by side. The first failure cancels the rest."""
    if len(samples) == 1:
        return await samples[0]
    try:
        async with asyncio.TaskGroup() as group:
            for sample in samples:
                group.create_task(sample)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
