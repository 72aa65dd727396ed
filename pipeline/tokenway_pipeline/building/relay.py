"""Writes the body that each leg's HTTP worker gets."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tokenway_pipeline.building.bootstrap import new_bootstrap
from tokenway_pipeline.building.call import Call, Leg
from tokenway_pipeline.engine_http import RelayRequest
from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.ids import new_id
from tokenway_pipeline.preparation.fields import Fields
from tokenway_pipeline.preparation.prepared import Relay, Route
from tokenway_pipeline.selection.placement import Placement
from tokenway_pipeline.trace_context import TraceContext, with_trace_context


def build_relay(relay: Relay, placement: Placement, trace: TraceContext) -> Call:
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
        each = [new_bootstrap(first) for _ in range(relay.prompts)]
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
    own = next((name for name in (model, relay.pool.name) if name in names), names[0])
    model = relay.loras[0] if relay.loras else own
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
