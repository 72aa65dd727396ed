"""The five stages, in order. Start reading here."""

from dataclasses import dataclass

from tokenway_pipeline.base.settings import TimeLimits
from tokenway_pipeline.building import build
from tokenway_pipeline.dispatch import dispatch, side_by_side
from tokenway_pipeline.dispatch.retrying import Retries, note_served
from tokenway_pipeline.fleet import LiveFleet
from tokenway_pipeline.ports.client import Client
from tokenway_pipeline.ports.observer import Observer
from tokenway_pipeline.preparation import prepare
from tokenway_pipeline.preparation.prepared import Job, Request
from tokenway_pipeline.processing import process
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.selection import Selector
from tokenway_pipeline.traffic import Ticket, Traffic


@dataclass(frozen=True, slots=True)
class Pipeline:
    fleet: LiveFleet
    selector: Selector
    traffic: Traffic
    retries: Retries
    time_limits: TimeLimits
    strict_outputs: bool

    async def run(self, request: Request, client: Client, observer: Observer) -> None:
        """Answer one request. Cancelling this call stops its work on every worker."""
        with await self.traffic.admit(request, observer) as ticket:
            prepared = await prepare(request, self.fleet, ticket)  # 1
            with Reply(prepared, request, client, observer, self.strict_outputs) as reply:
                await side_by_side(prepared.jobs, lambda job: self._serve(job, reply, ticket))
                note_served(prepared.jobs, reply, ticket)
                if prepared.writer and prepared.writer.saves:
                    await prepared.writer.save()

    async def _serve(self, job: Job, reply: Reply, ticket: Ticket) -> None:
        """A retry, or the rest of an output whose worker died, starts again at selection."""
        limits = self.time_limits
        with self.retries.begin(job, reply, ticket) as loop:
            while placement := await loop.select(self.selector):  # 2
                with placement:
                    call = build(placement, reply.is_stream, limits, loop.trace, loop.is_first)  # 3
                    sink = loop.resumed_sink or process(placement.job, reply)  # 5, fed by 4
                    attempt = dispatch(call, sink, ticket, limits, loop.waited)  # 4
                    await loop.run(attempt, sink)
