"""A request for an HTTP worker: which workers take it, and the body that each leg gets."""

import math
import re
from collections.abc import Hashable, Mapping
from typing import Any
from zlib import crc32

from msgspec import Raw

from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.base.trace_context import TraceContext, with_trace_context
from tokenway_pipeline.building import Call, Leg, new_bootstrap
from tokenway_pipeline.dispatch.attempt import Attempt, OpenLeg
from tokenway_pipeline.fleet import Role, Worker
from tokenway_pipeline.fleet.cache import Cursor
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.model.packed_ids import from_json
from tokenway_pipeline.ports.engine_http import RelayRequest
from tokenway_pipeline.preparation.bodies import Fields
from tokenway_pipeline.preparation.prepared import Relay
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.processing.sink import Sink
from tokenway_pipeline.relay.rules import LoraSpelling, RelayRules
from tokenway_pipeline.relay.sink import RelayLeg, RelaySink
from tokenway_pipeline.selection.placement import Placement
from tokenway_pipeline.traffic.usage import Demand

_ID_FIELDS = ("input_ids", "prompt", "token_ids")
# In the order in which a chat template writes them.
_TEXT_FIELDS = ("tools", "system", "instructions", "messages", "text", "prompt", "input", "query")
_SCORED_FIELDS = ("documents", "items")
_LENGTH_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens")
_BYTES_PER_TOKEN = 4  # of packed ids, and about that of text
_INLINE_MEDIA = re.compile(rb";base64,")
_QUOTE = re.compile(rb'"')
# Millions of tokens. What follows in a field is not compared with the workers' caches.
_LONGEST_TEXT_BYTES = 16 << 20
# Decoding more would hold up other clients' tokens. Such a prompt is compared as text.
_LONGEST_IDS_BYTES = 2 << 20


class RelayJob(Relay):
    path: str
    rules: RelayRules
    embeds: bool
    body: bytes
    fields: Fields
    headers: Mapping[str, str]
    names_a_rank: bool  # the client's own choice stands
    is_batch: bool
    prompts: int
    count: int  # of samples
    outputs: frozenset[str]  # the keys that the reply must hold
    experts_start: int
    wants_prompt_logprobs: bool
    # Merging a stream's expert rows takes token counts, which the client did not ask to see.
    adds_usage_on_a_pair: bool
    long_prompt: bytes | None = None  # of a long body, read while it was prepared on a thread

    def takers(self, workers: list[Worker]) -> list[Worker]:
        if self.rules.generates:
            kept = [worker for worker in workers if worker.relays and not worker.profile.embeds]
        else:  # A server that does not say what it makes may be asked, unless another one says.
            embeds = self.embeds and self.pool.has_embedder()
            kept = [w for w in workers if w.relays and (w.profile.embeds or not embeds)]
        # Servers of several models need not list the same ones.
        if name := self._other_name():
            return [worker for worker in kept if name in worker.profile.model_names] or kept
        return kept

    def takers_key(self) -> Hashable:
        return self.rules.generates, self.embeds, self._other_name()

    def _other_name(self) -> str | None:
        """Its `model`, if that is one of the further names that the pool's workers give."""
        if self.loras or not self.pool.aliases:
            return None
        name = self.fields["model"]
        return name if isinstance(name, str) and name in self.pool.aliases else None

    def demand(self) -> Demand:
        if not self.rules.runs_the_model:
            return Demand(0, 1, 0)
        raw = self.fields.raw
        if self.is_batch and self.fields.is_set("input_ids"):
            size = _BYTES_PER_TOKEN * (bytes(raw["input_ids"]).count(b",") + 1)
        else:
            size = len(self.long_prompt or prompt_bytes(self.fields, self.rules))
            size += sum(len(raw.get(name, b"")) for name in _SCORED_FIELDS)
        most = _max_new_tokens(self.fields) if self.rules.has_output and not self.embeds else 0
        return Demand(math.ceil(size / _BYTES_PER_TOKEN), self.count or 1, most)

    def prefix(self) -> tuple[Cursor, bytes]:
        fields = self.fields
        # A batch is compared as a whole, so its adapters count as one.
        adapter = self.loras[0] if len(self.loras) == 1 else self.loras or fields["lora_id"]
        salt = f"{fields['cache_salt'] or ''}{fields['extra_key'] or ''}"
        prompt = self.long_prompt or prompt_bytes(fields, self.rules)
        return Cursor.start(str(adapter or ""), salt), prompt

    def build(self, placement: Placement, trace: TraceContext) -> Call:
        return _build(self, placement, trace)

    def start_leg(self, leg: Leg, attempt: Attempt) -> OpenLeg:
        return RelayLeg(leg, attempt)

    def sink(self, reply: Reply) -> Sink:
        return RelaySink(self, reply)


def prompt_bytes(fields: Fields, rules: RelayRules) -> bytes:
    """What stands for the prompt in the workers' caches."""
    return _ids(fields.raw) or rules.lasting_text(_text(fields.raw))


def _max_new_tokens(fields: Fields) -> int | None:
    params = fields["sampling_params"]
    for name in _LENGTH_FIELDS:
        most = params.get(name) if isinstance(params, dict) else fields[name]
        if isinstance(most, int) and 0 <= most < 2**32:
            return most
    return None


def _ids(fields: Mapping[str, Raw]) -> bytes:
    for name in _ID_FIELDS:
        raw = fields.get(name)
        if raw and len(raw) <= _LONGEST_IDS_BYTES and (ids := from_json(bytes(raw))):
            return ids.tobytes()
    return b""


def _text(fields: Mapping[str, Raw]) -> bytes:
    """Still as JSON: a client writes the earlier turns the same way each time."""
    parts = [_without_media(fields[name]) for name in _TEXT_FIELDS if name in fields]
    return b"".join(parts) or bytes(memoryview(fields.get("input_ids", b""))[:_LONGEST_TEXT_BYTES])


def _without_media(raw: Raw) -> bytes:
    """A picture has far fewer tokens than its bytes suggest, so its checksum stands for it."""
    text, at, room = memoryview(raw), 0, _LONGEST_TEXT_BYTES
    parts: list[bytes | memoryview] = []
    while media := _INLINE_MEDIA.search(text, at, at + room):
        quote = _QUOTE.search(text, media.end())
        end = quote.start() if quote else len(text)
        parts += text[at : media.start()], b"%d" % crc32(text[media.start() : end])
        at, room = end, room - (media.end() - at)
    return b"".join([*parts, text[at : at + room]])


def _build(relay: RelayJob, placement: Placement, trace: TraceContext) -> Call:
    """The client's fields go as they came, with only the router's own beside them."""
    first = placement.workers[0]
    headers = with_trace_context(relay.headers, trace) if trace else relay.headers
    if Feature.OPENAI_HTTP in first.profile.features:
        request = RelayRequest(relay.path, _plain_body(relay, first), headers, ())
        return Call(placement, (Leg(first, request),), {relay.id: relay.id})
    if not relay.rules.generates:
        body = encode(_with_loras(relay)) if relay.loras else relay.body
        request = RelayRequest(relay.path, body, headers, ())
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
        fields = _with_loras(relay) if relay.loras else relay.fields.raw
        body = encode({**fields, **added, **_ranks(relay, worker, first)})
        legs.append(Leg(worker, RelayRequest(relay.path, body, headers, abort_ids)))
    return Call(placement, tuple(legs), engine_ids)


def _plain_body(relay: RelayJob, worker: Worker) -> bytes:
    """The router takes any name for its only model, and such a worker takes only its own."""
    names, model = worker.profile.model_names, relay.fields["model"]
    if not relay.loras and model in names and "rid" not in relay.fields.raw:
        return relay.body
    fields = {name: value for name, value in relay.fields.raw.items() if name != "rid"}
    own = next((name for name in (model, relay.pool.name) if name in names), names[0])
    model = relay.loras[0] if relay.loras else own
    return encode({**fields, "model": model})


def _with_loras(relay: RelayJob) -> Mapping[str, Any]:
    """Each route reads its own spelling, and would answer another with the base model."""
    lora, fields = relay.loras[0], relay.fields
    if relay.rules.lora_spelling is LoraSpelling.LORA_PATH:
        return fields.raw if fields.is_on("lora_path") else {**fields.raw, "lora_path": lora}
    if fields["model"] == lora:
        return {**fields.raw, "model": f"{relay.pool.name}:{lora}"}
    return fields.raw


def _ranks(relay: RelayJob, worker: Worker, first: Worker) -> dict[str, int]:
    if relay.names_a_rank:
        return {}
    ranks = {"routed_dp_rank": worker.dp_rank}
    if worker is not first:
        ranks["disagg_prefill_dp_rank"] = first.dp_rank
    return {name: rank for name, rank in ranks.items() if rank is not None}
