"""Stage 3: write the engine request for each leg of a placement."""

import os
from dataclasses import dataclass, replace

from tokenway_pipeline.engine import Bootstrap, EngineRequest, LogprobOptions
from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.ids import new_id
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.selection.placement import Placement

DEFAULT_BOOTSTRAP_PORT = 8998
# Tokens in a message of a whole reply. It is still streamed, so that it can be stopped.
_WHOLE_REPLY_INTERVAL = 128


@dataclass(frozen=True, slots=True)
class Leg:
    worker: Worker
    request: EngineRequest


@dataclass(frozen=True, slots=True)
class Call:
    """One attempt at a sample. The last leg is the one that generates."""

    legs: tuple[Leg, ...]


def build(sample: Sample, placement: Placement, *, stream: bool) -> Call:
    request_id = new_id()
    first = placement.workers[0]
    bootstrap = _bootstrap(first) if first.role is Role.PREFILL else None
    interval = _stream_interval(sample, stream)
    return Call(
        tuple(
            Leg(
                worker,
                EngineRequest(
                    id=request_id,
                    prompt_ids=sample.prompt_ids,
                    sampling=sample.sampling,
                    logprobs=_logprobs(sample.logprobs, worker.role),
                    stream_interval=interval,
                    bootstrap=bootstrap,
                ),
            )
            for worker in placement.workers
        )
    )


def _bootstrap(prefill: Worker) -> Bootstrap:
    # Not from `random`: trainers seed it, and two routers would then share their rooms.
    room = 1 + int.from_bytes(os.urandom(8)) % (2**31 - 1)
    return Bootstrap(prefill.host, prefill.profile.bootstrap_port or DEFAULT_BOOTSTRAP_PORT, room)


def _logprobs(options: LogprobOptions | None, role: Role) -> LogprobOptions | None:
    if options is not None and role is Role.DECODE:
        return replace(options, prompt_start=None)
    return options


def _stream_interval(sample: Sample, stream: bool) -> int | None:
    if stream or sample.stream_interval:
        return sample.stream_interval
    # The router matches the stop strings, so it must see each token to stop in time.
    return 1 if sample.stops.strings else _WHOLE_REPLY_INTERVAL
