"""Reads streams of the Responses API, and holds them to its rules and to the SDK's types."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.pipeline.dialects.chat.support import SCHEMA, saying

RESPONSES = "/v1/responses"
FORECAST = {"type": "function", "parameters": SCHEMA, "name": "forecast"}
_EVENT = TypeAdapter(ResponseStreamEvent)
_FIELD_OF_CALL = {"function_call": "arguments", "custom_tool_call": "input"}


def read_events(text):
    *blocks, done = [block for block in text.split("\n\n") if block and block[0] != ":"]
    assert done == "data: [DONE]", text
    events = []
    for number, block in enumerate(blocks):
        name, data = block.split("\n")
        events.append(event := json.loads(data.removeprefix("data: ")))
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
    return events


def text_of(item):
    if "content" in item:
        return "".join(part["text"] for part in item["content"])
    return item[_FIELD_OF_CALL.get(item["type"], "arguments")]


def add_up(events):
    """The final response, which must be what the events before it add up to."""
    created, in_progress, *middle, last = events
    assert [created["type"], in_progress["type"]] == ["response.created", "response.in_progress"]
    assert (created["response"]["output"], created["response"]["status"]) == ([], "in_progress")
    items, item = [], None
    for event in middle:
        kind = event["type"].removeprefix("response.")
        assert event["output_index"] == len(items)
        if kind == "output_item.added":
            assert item is None
            item, text, logprobs, steps = event["item"], "", [], []
            assert not text_of(item)
        elif kind == "output_item.done":
            assert event["item"]["id"] == item["id"]
            if "content" in item:
                assert steps[0] == "content_part.added"
                assert steps[-1] == "content_part.done"
                assert event["item"]["content"][0].get("logprobs", []) == logprobs
            if item["type"] != "tool_search_call":
                assert text_of(event["item"]) == text
            items.append(event["item"])
            item = None
        else:
            assert event["item_id"] == item["id"]
            steps.append(kind)
            if kind.endswith(".delta"):
                text += event["delta"]
                logprobs += event.get("logprobs", [])
            elif kind.endswith(".done"):
                whole = event.get("part", event)
                assert text == next(whole[k] for k in ("text", "arguments", "input") if k in whole)
    response = last["response"]
    assert item is None
    assert (last["type"], response["output"]) == (f"response.{response['status']}", items)
    assert response["id"] == created["response"]["id"]
    return response


def gist(response):
    return [
        (item["type"], *filter(None, map(item.get, ("namespace", "name"))), text_of(item))
        for item in response["output"]
    ]


def _without_ids(response):
    output = [item | {"id": None, "call_id": None} for item in response["output"]]
    usage = response["usage"] | {"input_tokens_details": None}
    return response | {
        "id": 0,
        "created_at": 0,
        "completed_at": 0,
        "output": output,
        "usage": usage,
    }


async def stream(cluster, body):
    answer = await cluster.post(RESPONSES, body | {"stream": True})
    assert answer.status == 200, answer.text
    return read_events(answer.text)


async def respond(cluster, text, chunk_sizes=(1,), **fields):
    """The response, which must be the same whole and streamed."""
    body = {"input": "Hello", **saying(cluster, text, chunk_sizes=list(chunk_sizes)), **fields}
    events = await stream(cluster, body)
    whole = await cluster.whole(RESPONSES, body | saying(cluster, text))
    for event in events:
        _EVENT.validate_python(event)
    Response.model_validate(whole)
    assert _without_ids(add_up(events)) == _without_ids(whole)
    return whole
