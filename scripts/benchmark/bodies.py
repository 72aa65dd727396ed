"""The JSON of a request. Each router gets the same bytes."""

from typing import Any

import msgspec

from benchmark.exchange import Ask
from benchmark.servers import MODEL_NAME

_TOOL = {
    "type": "function",
    "function": {
        "name": "search",
        "description": "Search the documentation.",
        "parameters": {
            "type": "object",
            "properties": {"query": {"type": "string"}, "limit": {"type": "integer"}},
            "required": ["query"],
        },
    },
}


def path_and_body(ask: Ask) -> tuple[str, bytes]:
    path = "/v1/chat/completions" if ask.is_chat else "/generate"
    body = _chat_body(ask) if ask.is_chat else _generate_body(ask)
    return path, msgspec.json.encode({"model": MODEL_NAME, "stream": ask.stream, **body})


def _chat_body(ask: Ask) -> dict[str, Any]:
    body: dict[str, Any] = {
        "messages": ask.messages,
        "max_tokens": ask.output_tokens,
    }
    if ask.stop:
        body["stop"] = [ask.stop]
    if ask.tools:
        body["tools"] = [_TOOL]
    if ask.logprobs:
        body |= {"logprobs": True, "top_logprobs": ask.top_logprobs}
    if ask.stream:
        body["stream_options"] = {"include_usage": True}
    return body


def _generate_body(ask: Ask) -> dict[str, Any]:
    return {
        "input_ids": ask.prompt,
        "sampling_params": {"max_new_tokens": ask.output_tokens},
        "return_logprob": ask.logprobs,
        **({"return_routed_experts": True} if ask.routed_experts else {}),
    }
