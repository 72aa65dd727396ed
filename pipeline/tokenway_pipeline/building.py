"""Stage 3: write the engine request for each leg of a placement."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec

from tokenway_pipeline.engine import Bootstrap, EngineRequest, Finish, LogprobOptions
from tokenway_pipeline.engine_http import RelayRequest
from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.ids import new_id
from tokenway_pipeline.preparation.prepared import Relay, Route, Sample
from tokenway_pipeline.preparation.relay import Fields
from tokenway_pipeline.records import Record, replace
from tokenway_pipeline.selection.placement import Placement
from tokenway_pipeline.settings import TimeLimits
from tokenway_pipeline.trace_context import TraceContext, with_trace_context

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


def build(placement: Placement, stream: bool, limits: TimeLimits, trace: TraceContext) -> Call:
    if isinstance(placement.job, Relay):
        return _build_relay(placement.job, placement, trace)
    sample, first = placement.job, placement.workers[0]
    request_id = new_id()
    bootstrap = _bootstrap(first) if first.role is Role.PREFILL else None
    interval = _stream_interval(sample, stream, limits)
    stores = sample.extras is not None and sample.extras.via_store
    legs = [
        Leg(
            worker,
            EngineRequest(
                id=request_id,
                prompt_ids=sample.prompt_ids,
                sampling=sample.sampling,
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


def _build_relay(relay: Relay, placement: Placement, trace: TraceContext) -> Call:
    """The client's fields go as they came, with only the router's own beside them."""
    first = placement.workers[0]
    headers = with_trace_context(relay.headers, trace) if trace else relay.headers
    if first.profile.model_names:
        request = RelayRequest(relay.route, _plain_body(relay, first), headers, ())
        return Call(placement, (Leg(first, request),), {relay.id: relay.id})
    if not relay.route.generates:
        body = msgspec.json.encode(_with_loras(relay)) if relay.loras else relay.body
        request = RelayRequest(relay.route, body, headers, ())
        return Call(placement, (Leg(first, request),), {})
    added: dict[str, Any] = {}
    if relay.part_ids:
        engine_ids = {part_id: new_id() for part_id in relay.part_ids}
        abort_ids = added["rid"] = list(engine_ids.values())
    else:
        rid = added["rid"] = relay.id if relay.id_is_unused else new_id()
        engine_ids = {relay.id: rid}
        # The engine numbers the prompts of a batch, and newer ones abort by the whole id.
        abort_ids = [rid, *(f"{rid}_{i}" for i in range(relay.count) if relay.is_batch)]
    if first.role is Role.PREFILL:
        each = [_bootstrap(first) for _ in range(relay.prompts)]
        for name in ("host", "port", "room"):
            values = [getattr(bootstrap, name) for bootstrap in each]
            added[f"bootstrap_{name}"] = values if relay.is_batch else values[0]
        if relay.adds_usage_on_a_pair:
            added["stream_options"] = {"include_usage": True}
    legs = []
    for worker in placement.workers:
        fields = _with_loras(relay) if relay.loras else relay.fields
        body = msgspec.json.encode({**fields, **added, **_ranks(relay, worker, first)})
        legs.append(Leg(worker, RelayRequest(relay.route, body, headers, abort_ids)))
    return Call(placement, tuple(legs), engine_ids)


def _plain_body(relay: Relay, worker: Worker) -> bytes:
    """The router takes any name for its only model, and such a worker takes only its own."""
    names, model = worker.profile.model_names, Fields(relay.fields)["model"]
    if not relay.loras and model in names and "rid" not in relay.fields:
        return relay.body
    fields = {name: value for name, value in relay.fields.items() if name != "rid"}
    model = relay.loras[0] if relay.loras else model if model in names else names[0]
    return msgspec.json.encode({**fields, "model": model})


def _with_loras(relay: Relay) -> Mapping[str, Any]:
    """Each route reads its own spelling, and would answer another with the base model."""
    lora, fields = relay.loras[0], Fields(relay.fields)
    if relay.route in (Route.GENERATE, Route.ENCODE):  # These have no `model`.
        return relay.fields if fields.is_on("lora_path") else {**relay.fields, "lora_path": lora}
    if fields["model"] == lora:
        return {**relay.fields, "model": f"{relay.pool.name}:{lora}"}
    return relay.fields


def _ranks(relay: Relay, worker: Worker, first: Worker) -> dict[str, int]:
    if relay.names_a_rank:
        return {}
    ranks = {"routed_dp_rank": worker.dp_rank}
    if worker is not first:
        ranks["disagg_prefill_dp_rank"] = first.dp_rank
    return {name: rank for name, rank in ranks.items() if rank is not None}


def _bootstrap(prefill: Worker) -> Bootstrap:
    """The room is from 1 to 2³¹ − 1, and its remainder names the rank, as the engine expects."""
    ranks = 1 if prefill.dp_rank is None else prefill.profile.dp_size
    # Not from `random`: trainers seed it, and two routers would then share their rooms.
    turn = 1 + int.from_bytes(os.urandom(8)) % (2**31 // ranks - 1)
    port = prefill.profile.bootstrap_port or DEFAULT_BOOTSTRAP_PORT
    return Bootstrap(prefill.host, port, turn * ranks + (prefill.dp_rank or 0))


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
