import json

from anthropic import AsyncAnthropic
from anthropic.types import RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.pipeline.dialects.chat.support import SCHEMA

MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
ASK = {"model": "tiny", "max_tokens": 200, "messages": [{"role": "user", "content": "Hello"}]}
FORECAST = {"name": "forecast", "description": "The weather.", "input_schema": SCHEMA}
_EVENT = TypeAdapter(RawMessageStreamEvent)


def sdk(cluster, **options):
    return AsyncAnthropic(base_url=cluster.url, **{"api_key": "none", "max_retries": 0, **options})


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def events_of(answer):
    """Each is named as its type, and is valid by the SDK's models."""
    events = []
    for block in filter(None, answer.text.split("\n\n")):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
        if events[-1]["type"] not in ("ping", "error"):
            _EVENT.validate_python(events[-1])
    return events
