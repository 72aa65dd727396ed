"""Stage 3: write the engine request for each leg of a placement."""

from tokenway_pipeline.building.bootstrap import new_bootstrap
from tokenway_pipeline.building.call import Call, Leg
from tokenway_pipeline.building.relay import build_relay
from tokenway_pipeline.engine import EngineRequest, LogprobOptions
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.ids import new_id
from tokenway_pipeline.preparation.prepared import Relay, Sample
from tokenway_pipeline.records import replace
from tokenway_pipeline.selection.placement import Placement
from tokenway_pipeline.settings import TimeLimits
from tokenway_pipeline.trace_context import TraceContext

__all__ = ["Call", "Leg", "build"]

# Tokens in a message of a whole reply. It is still streamed, so that it can be stopped.
_WHOLE_REPLY_INTERVAL = 128
# Messages must come well within the time limit, even from a worker this slow.
_SLOWEST_SECONDS_PER_TOKEN = 4


def build(placement: Placement, stream: bool, limits: TimeLimits, trace: TraceContext) -> Call:
    if isinstance(placement.job, Relay):
        return build_relay(placement.job, placement, trace)
    sample, first = placement.job, placement.workers[0]
    request_id = new_id()
    bootstrap = new_bootstrap(first) if first.role is Role.PREFILL else None
    interval = _stream_interval(sample, stream, limits)
    stores = sample.extras is not None and sample.extras.via_store
    # The legs of a pair make one output, so both take the defaults of the one that generates.
    sampling = sample.sampling.with_defaults(placement.workers[-1].profile.sampling_defaults)
    legs = [
        Leg(
            worker,
            EngineRequest(
                id=request_id,
                prompt_ids=sample.prompt_ids,
                sampling=sampling,
                logprobs=_logprobs(sample.logprobs, worker.role),
                extras=sample.extras,
                stop_strings=sample.stops.strings if stores else (),
                stream_interval=interval,
                bootstrap=bootstrap,
                dp_rank=worker.dp_rank,
                lora=sample.lora and (worker.profile.loras or {}).get(sample.lora, sample.lora),
                embeds=sample.embeds,
                trace=trace,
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


def _stream_interval(sample: Sample, stream: bool, limits: TimeLimits) -> int | None:
    if stream or sample.stream_interval:
        return sample.stream_interval
    # The router matches the stop strings, so it must see each token to stop in time.
    if sample.stops.strings:
        return 1
    in_time = limits.between_tokens / _SLOWEST_SECONDS_PER_TOKEN
    return max(1, int(min(_WHOLE_REPLY_INTERVAL, in_time)))
