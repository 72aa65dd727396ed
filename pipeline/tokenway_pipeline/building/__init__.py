"""Stage 3: write the engine request for each leg of a placement."""

import os
from collections.abc import Mapping

from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.lazy_bytes import PIECE_NUMBERS
from tokenway_pipeline.base.records import Record, replace
from tokenway_pipeline.base.settings import TimeLimits
from tokenway_pipeline.base.trace_context import TraceContext
from tokenway_pipeline.building.stops import worker_may_stop
from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.ports.engine import Bootstrap, EngineRequest, Finish, LogprobOptions
from tokenway_pipeline.ports.engine_http import RelayRequest
from tokenway_pipeline.preparation.prepared import Relay, Sample
from tokenway_pipeline.selection.placement import Placement

DEFAULT_BOOTSTRAP_PORT = 8998
# Tokens in a message of a whole reply. It is still streamed, so that it can be stopped.
_WHOLE_REPLY_INTERVAL = 128
# Messages must come well within the time limit, even from a worker this slow.
_SLOWEST_SECONDS_PER_TOKEN = 4


class Leg(Record):
    worker: Worker
    request: EngineRequest | RelayRequest

    def after(self, prefill: Finish) -> "Leg":
        assert isinstance(self.request, EngineRequest)
        return Leg(self.worker, replace(self.request, handoff=prefill.handoff))


class Call(Record):
    """One attempt at a job. The last leg is the one that generates."""

    placement: Placement
    legs: tuple[Leg, ...]
    engine_ids: Mapping[str, str]  # by the id that the client knows
    in_sequence: bool = False  # whether the second leg needs what the first one ends with


def build(
    placement: Placement, stream: bool, limits: TimeLimits, trace: TraceContext, is_first: bool
) -> Call:
    if isinstance(placement.job, Relay):
        return placement.job.build(placement, trace)
    sample, first, last = placement.job, placement.workers[0], placement.workers[-1]
    request_id = new_id()
    bootstrap = new_bootstrap(first) if first.role is Role.PREFILL else None
    interval = sample.stream_interval
    stop_strings: tuple[str, ...] = ()
    if not (stream or interval):
        stop_strings = _stops_to_offer(sample, last) if is_first else ()
        # Where only the router matches the strings, it must see each token to stop in time.
        interval = 1 if stop_strings != sample.stops.strings else _long_interval(sample, limits)
    if sample.extras is not None and sample.extras.via_store:
        stop_strings = sample.stops.strings
    # The legs of a pair make one output, so both take the defaults of the one that generates.
    sampling = sample.sampling.with_defaults(last.profile.sampling_defaults)
    legs = [
        Leg(
            worker,
            EngineRequest(
                id=request_id,
                prompt_ids=sample.prompt_ids,
                sampling=sampling,
                logprobs=_logprobs(sample.logprobs, worker.role),
                extras=sample.extras,
                stop_strings=stop_strings if worker is last else (),
                stream_interval=interval,
                bootstrap=bootstrap,
                dp_rank=worker.dp_rank,
                lora=sample.lora and (worker.profile.loras or {}).get(sample.lora, sample.lora),
                embeds=sample.embeds,
                trace=trace,
                images=sample.images,
                cache_keys=sample.cache_keys,
                priority=sample.priority
                if sample.priority is not None and Feature.PRIORITY in worker.profile.features
                else None,
            ),
        )
        for worker in placement.workers
    ]
    in_sequence = bootstrap is not None and first.profile.pairs_in_sequence
    return Call(placement, tuple(legs), {sample.id: request_id}, in_sequence)


def _logprobs(options: LogprobOptions | None, role: Role) -> LogprobOptions | None:
    if options is not None and role is Role.DECODE:
        return replace(options, prompt_start=None)
    return options


def _stops_to_offer(sample: Sample, worker: Worker) -> tuple[str, ...]:
    """For the first attempt at a whole reply, which can start again if the worker gets it wrong."""
    strings = sample.stops.strings
    return strings if strings and worker.profile.takes_stops and worker_may_stop(sample) else ()


def _long_interval(sample: Sample, limits: TimeLimits) -> int:
    in_time = limits.between_tokens / _SLOWEST_SECONDS_PER_TOKEN
    if logprobs := sample.logprobs:  # Reading a message holds up the loop.
        in_time = min(in_time, 2 * PIECE_NUMBERS / max(1, logprobs.top + len(logprobs.token_ids)))
    return max(1, int(min(_WHOLE_REPLY_INTERVAL, in_time)))


def new_bootstrap(prefill: Worker) -> Bootstrap:
    """The room is from 1 to 2³¹ − 1, and its remainder names the rank, as the engine expects."""
    ranks = 1 if prefill.dp_rank is None else prefill.profile.dp_size
    # Not from `random`: trainers seed it, and two routers would then share their rooms.
    turn = 1 + int.from_bytes(os.urandom(8)) % (2**31 // ranks - 1)
    port = prefill.profile.bootstrap_port or DEFAULT_BOOTSTRAP_PORT
    return Bootstrap(prefill.host, port, turn * ranks + (prefill.dp_rank or 0))
