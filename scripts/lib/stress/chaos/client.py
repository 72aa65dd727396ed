"""Sends a request, and reduces its reply to what a fault must not change.

Chunk borders, ids and times may change.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec

from lib.benchmark.targets.replies import stream_chunks
from lib.harness.processes import BenchmarkError
from lib.stress.chaos.plan import Case
from lib.stress.router_client import record

Transcript = dict[str, Any]
"""Flat, so that a difference has a name, such as `1.logprobs.content`."""

_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")
_PER_TOKEN = ("output_token_logprobs", "output_top_logprobs")


def transcribe(path: str, chunks: list[Any], *, stream: bool) -> Transcript:
    """A whole reply is one chunk."""
    for chunk in chunks:
        if "error" in chunk:
            raise ValueError(f"the reply holds an error: {chunk['error']}")
    if path != "/generate":
        return _openai(chunks)
    if stream:
        return _generate([(chunk.get("index", 0), chunk) for chunk in chunks])
    [body] = chunks
    return _generate(list(enumerate(body if isinstance(body, list) else [body])))


def first_difference(got: Transcript, wanted: Transcript) -> str | None:
    for name in sorted(got.keys() | wanted.keys()):
        if got.get(name) != wanted.get(name):
            return f"{name} is {got.get(name)!r:.300}, and should be {wanted.get(name)!r:.300}"
    return None


def _openai(chunks: list[Any]) -> Transcript:
    lists: dict[str, list[Any]] = defaultdict(list)
    texts: dict[str, str] = defaultdict(str)
    for chunk in chunks:
        if usage := chunk.get("usage"):
            lists["usage"].append([usage[name] for name in _COUNTS])
        for choice in chunk["choices"]:
            index, message = choice["index"], choice.get("delta") or choice.get("message") or {}
            texts[f"{index}.text"] += choice.get("text") or message.get("content") or ""
            for name, rows in (choice.get("logprobs") or {}).items():
                if rows:
                    lists[f"{index}.logprobs.{name}"] += rows
            if reason := choice.get("finish_reason"):
                lists[f"{index}.finish"].append([reason, choice.get("matched_stop")])
    return {**lists, **texts}


def _generate(parts: list[tuple[int, Any]]) -> Transcript:
    seen: Transcript = {}
    for index, part in parts:
        meta = part["meta_info"]
        # A chunk holds the whole text so far. A later one would hide a gap or a repeat in it.
        if not part["text"].startswith(seen.get(f"{index}.text", "")):
            seen[f"{index}.took_text_back"] = True
        seen[f"{index}.text"] = part["text"]
        seen[f"{index}.usage"] = [meta.get(name) for name in _COUNTS]
        if reason := meta.get("finish_reason"):
            seen.setdefault(f"{index}.finish", []).append(reason)
        columns = {"ids": part.get("output_ids"), **{name: meta.get(name) for name in _PER_TOKEN}}
        for name, rows in columns.items():
            if rows:
                # Routers differ in whether these hold everything so far, or only what is new.
                is_whole = len(rows) == meta["completion_tokens"]
                earlier = [] if is_whole else seen.get(f"{index}.{name}", [])
                seen[f"{index}.{name}"] = earlier + rows
    return seen


# Several times the longest fault, so that a router may also just wait for a frozen worker.
_PATIENCE_SECONDS = 20


async def ask(http: aiohttp.ClientSession, case: Case) -> Transcript | str:
    """The reply, or why there was none."""
    stream = case.body["stream"]
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            recording = await record(http, case.path, msgspec.json.encode(case.body))
    except TimeoutError:
        return f"no end after {_PATIENCE_SECONDS} s"
    except BenchmarkError as error:
        return str(error)
    try:
        if stream:
            chunks = [chunk for _, chunk in stream_chunks(recording)]
        else:
            chunks = [msgspec.json.decode(recording.body)]
        return transcribe(case.path, chunks, stream=stream)
    except (LookupError, TypeError, ValueError, msgspec.DecodeError) as error:
        return f"{error}; the reply ends {recording.body[-200:]!r}"


async def hang_up(http: aiohttp.ClientSession, case: Case, after_seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(after_seconds):
            await ask(http, case)
