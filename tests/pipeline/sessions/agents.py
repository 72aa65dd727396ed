"""One turn on each of the three APIs. The history is in chat's form, and so is the reply."""

import json
from contextlib import suppress

import pydantic_core

from tests.support.replies import add_up_chat


def reply(content, thought, calls):
    made = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in calls
    ]
    return {
        "role": "assistant",
        "content": content,
        "reasoning_content": thought,
        "tool_calls": made,
    }


def calls_in(message):
    return [(call["id"], *call["function"].values()) for call in message.get("tool_calls") or ()]


def data_of(answer):
    lines = [line[6:] for line in answer.text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


async def post(cluster, path, body):
    answer = await cluster.post(path, body)
    assert answer.status == 200, answer.text
    return answer


async def chat(cluster, base, messages, tools, most, **fields):
    body = {"messages": messages, "tools": tools, "max_tokens": most, **fields}
    answer = await post(cluster, f"{base}/chat/completions", body)
    [choice] = add_up_chat(data_of(answer)) if fields.get("stream") else answer.json["choices"]
    message = choice["message"]
    return reply(message["content"], message.get("reasoning_content"), calls_in(message))


async def responses(cluster, base, messages, tools, most, **fields):
    items = []
    for message in messages:
        if thought := message.get("reasoning_content"):
            content = [{"type": "reasoning_text", "text": thought}]
            items.append({"type": "reasoning", "summary": [], "content": content})
        if message["role"] == "tool":
            result = {"call_id": message["tool_call_id"], "output": message["content"]}
            items.append({"type": "function_call_output", **result})
        elif message["content"] or not calls_in(message):
            items.append({"role": message["role"], "content": message["content"] or ""})
        items += [
            {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}
            for call_id, name, arguments in calls_in(message)
        ]
    flat = [{"type": "function", "strict": False, **tool["function"]} for tool in tools]
    body = {"input": items, "tools": flat, "max_output_tokens": most, "store": False, **fields}
    answer = await post(cluster, f"{base}/responses", body)
    output = (data_of(answer)[-1]["response"] if fields.get("stream") else answer.json)["output"]

    def text(kind):
        return "".join(
            p["text"] for item in output if item["type"] == kind for p in item["content"]
        )

    calls = [(i["call_id"], i["name"], i["arguments"]) for i in output if "call_id" in i]
    return reply(text("message"), text("reasoning"), calls)


async def anthropic(cluster, base, messages, tools, most, **fields):
    turns = []
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            result = {"tool_use_id": message["tool_call_id"], "content": content}
            turns.append({"role": "user", "content": [{"type": "tool_result", **result}]})
            continue
        blocks = [{"type": "text", "text": content}] if content else []
        if thought := message.get("reasoning_content"):
            blocks.insert(0, {"type": "thinking", "thinking": thought, "signature": ""})
        blocks += [
            {"type": "tool_use", "id": call_id, "name": name, "input": _whole_values(arguments)}
            for call_id, name, arguments in calls_in(message)
        ]
        turns.append({"role": role, "content": blocks})
    offered = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in (tool["function"] for tool in tools)
    ]
    body = {"messages": turns, "tools": offered, "max_tokens": most, **fields}
    answer = await post(cluster, f"{base}/messages", body)
    blocks = _add_up_blocks(data_of(answer)) if fields.get("stream") else answer.json["content"]
    calls = [
        (block["id"], block["name"], block.get("partial_json") or json.dumps(block["input"]))
        for block in blocks
        if block["type"] == "tool_use"
    ]
    texts = ("".join(block.get(key, "") for block in blocks) for key in ("text", "thinking"))
    return reply(*texts, calls)


def _whole_values(arguments):
    with suppress(ValueError):
        return pydantic_core.from_json(arguments or "{}", allow_partial=True)
    return {}


def _add_up_blocks(events):
    blocks = []
    for event in events:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            for key in event["delta"].keys() - {"type"}:
                blocks[-1][key] = blocks[-1].get(key, "") + event["delta"][key]
    return blocks


APIS = (chat, responses, anthropic)
