"""Sends a case, and puts its answer in a form that timing and chunking have no effect on."""

import asyncio
import json
from base64 import b64decode
from typing import Any

import aiohttp
import grpc
from google.protobuf.json_format import ParseDict

from lib.sglang_check.cases import Case
from lib.sglang_check.scheduler_log import SchedulerLog
from lib.sglang_check.servers import Urls
from tokenway.v1 import inference_pb2
from tokenway.v1.inference_pb2_grpc import InferenceStub

_FLUSH_SECONDS = 60


async def ask(
    session: aiohttp.ClientSession, urls: Urls, case: Case, log: SchedulerLog
) -> dict[str, Any]:
    for url in urls.caches or [urls.router]:
        await _flush_cache(session, url)
    log.take()
    if case.door_method and urls.door:
        answer = await _ask_door(urls.door, case.door_method, case.body)
    else:
        answer = await _ask_over_http(session, urls.router, case)
    if answer["status"] != 200:
        return answer
    return ({"status": 200} if case.is_sampled else answer) | {"scheduler": log.take()}


async def _ask_door(address: str, method: str, body: dict[str, Any]) -> dict[str, Any]:
    request = ParseDict(body, getattr(inference_pb2, f"{method}Request")())
    async with grpc.aio.insecure_channel(address) as channel:
        try:
            await getattr(InferenceStub(channel), method)(request)
        except grpc.aio.AioRpcError as error:
            return {"status": error.code().name, "error": error.details()}
    return {"status": 200}


async def _ask_over_http(session: aiohttp.ClientSession, url: str, case: Case) -> dict[str, Any]:
    async with session.post(url + case.path, json=case.body) as response:
        if response.status != 200:
            return {"status": response.status, "error": await response.text()}
        if not case.body.get("stream"):
            return {"status": 200, "reply": await response.json()}
        events: list[Any] = []
        async for line in response.content:
            if not line.startswith(b"data: "):
                continue
            data = line[6:].strip()
            events.append("[DONE]" if data == b"[DONE]" else json.loads(data))
            if case.is_aborted and len(events) == 1:
                await session.post(url + "/abort_request", json={"rid": case.body["rid"]})
    is_done = events[-1] == "[DONE]" and bool(events.pop())
    reply = _join_generate(events) if case.path == "/generate" else _join_openai(events)
    return {"status": 200, "done": is_done, "reply": _aborted(reply) if case.is_aborted else reply}


async def _flush_cache(session: aiohttp.ClientSession, url: str) -> None:
    """So that `cached_tokens` is the same each way. It also shows that no request still runs."""
    async with asyncio.timeout(_FLUSH_SECONDS):
        while True:
            async with session.post(url + "/flush_cache") as response:
                if response.ok:
                    return
            await asyncio.sleep(0.1)


def _join_generate(events: list[Any]) -> Any:
    """Each sample's last event, and whether each event before it was a beginning of the next."""
    last: dict[int, Any] = {}
    for event in events:
        before = last.get(index := event.get("index", 0), {"grows": True})
        ids = before.get("output_ids", [])
        event["grows"] = before["grows"] and event.get("output_ids", [])[: len(ids)] == ids
        last[index] = event
    return [last[index] for index in sorted(last)]


def _join_openai(events: list[Any]) -> Any:
    whole: dict[str, Any] = {}
    choices: dict[int, Any] = {}
    for event in events:
        for choice in event.pop("choices", ()):
            choices[choice["index"]] = _add(choices.get(choice["index"]), choice)
        whole = _add(whole, event)
    return whole | {"choices": [choices[index] for index in sorted(choices)]}


def _add(whole: Any, part: Any, name: str = "") -> Any:
    if whole is None or part is None:
        return part if whole is None else whole
    if isinstance(part, dict):
        return whole | {key: _add(whole.get(key), value, key) for key, value in part.items()}
    return whole + part if isinstance(part, list) or name in ("text", "content") else part


def _aborted(samples: list[Any]) -> Any:
    """Where an abort lands is chance, so only what holds at any length is kept."""
    sample = samples[0]
    ids, meta = sample["output_ids"], sample["meta_info"]
    positions = meta["prompt_tokens"] + len(ids) - 1
    return {
        "first_id": ids[0],
        "grows": sample["grows"],
        "finish_reason": meta["finish_reason"],
        "uncounted_ids": len(ids) - meta["completion_tokens"],
        "logprobs_match_ids": [entry[1] for entry in meta["output_token_logprobs"]] == ids,
        "expert_bytes_per_position": len(b64decode(meta.get("routed_experts", ""))) / positions,
    }
