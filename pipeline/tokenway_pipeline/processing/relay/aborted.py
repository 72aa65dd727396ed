"""The reply to a request that was aborted before any worker had finished answering it."""

import time
from typing import Any

from tokenway_pipeline.errors import TokenwayError
from tokenway_pipeline.preparation.prepared import Relay, Route
from tokenway_pipeline.processing.choice import encode, sse
from tokenway_pipeline.processing.relay.documents import parse
from tokenway_pipeline.processing.relay.events import split_events


def aborted_reply(relay: Relay, *, stream: bool) -> bytes:
    if not relay.route.generates:
        raise TokenwayError(503, "the request was aborted", code="aborted")
    if relay.route is Route.GENERATE:
        responses = [_response(relay, index) for index in range(relay.count)]
        is_array = relay.is_batch or relay.count > 1
        whole = responses if is_array else responses[0]
        events = [r | {"index": i} if is_array else r for i, r in enumerate(responses)]
    else:
        whole = _openai_reply(relay, stream)
        events = [whole]
    return b"".join([*map(sse, events), b"data: [DONE]\n\n"]) if stream else encode(whole)


def aborted_ending(relay: Relay, latest_events: bytes) -> bytes:
    """Ends the worker's stream under the worker's own id."""
    event = _openai_reply(relay, stream=True)
    del event["usage"]
    for choice in event["choices"]:
        choice.get("delta", {}).pop("role", None)  # Clients add the deltas up.
    for _, payload in split_events(latest_events):
        if payload and isinstance(last := parse(payload), dict):
            event |= {key: last[key] for key in ("id", "created", "model") if key in last}
    return sse(event) + b"data: [DONE]\n\n"


def _response(relay: Relay, index: int) -> dict[str, Any]:
    if relay.part_ids:
        sample_id = relay.part_ids[index * len(relay.part_ids) // relay.count]
    else:
        sample_id = f"{relay.id}_{index}" if relay.is_batch or relay.count > 1 else relay.id
    meta = {
        "id": sample_id,
        "finish_reason": {"type": "abort", "message": "Aborted"},
        "prompt_tokens": 0,
        "completion_tokens": 0,
        "cached_tokens": 0,
        "weight_version": None,
        "output_token_logprobs": [],
    }
    return {"text": "", "output_ids": [], "meta_info": meta}


def _openai_reply(relay: Relay, stream: bool) -> dict[str, Any]:
    kind = "text_completion"
    choice: dict[str, Any] = {"text": ""}
    if relay.route is Route.CHAT:
        kind = "chat.completion.chunk" if stream else "chat.completion"
        choice = {"delta" if stream else "message": {"role": "assistant", "content": ""}}
    if "meta_info" in relay.outputs:
        choice["meta_info"] = _response(relay, 0)["meta_info"]
    ending = {"logprobs": None, "finish_reason": "abort"}
    return {
        "id": relay.id,
        "object": kind,
        "created": int(time.time()),
        "model": relay.pool.name,
        "choices": [{"index": index, **choice, **ending} for index in range(relay.count)],
        "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
    }
