"""Reads what a reply says, and when its tokens came."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from lib.benchmark.exchange import Ask, Content, Recording, Reply
from lib.harness.processes import BenchmarkError


def read_reply(ask: Ask, recording: Recording) -> Reply:
    try:
        if ask.stream:
            return (_read_chat_stream if ask.is_chat else _read_cumulative_stream)(recording)
        read = _read_chat if ask.is_chat else _read_generate
        return Reply(read(msgspec.json.decode(recording.body)), [recording.pieces[-1][0]])
    except (LookupError, TypeError, ValueError, msgspec.DecodeError) as error:
        ending = recording.body[-400:]
        raise BenchmarkError(f"malformed reply ({error!r}), ending {ending!r}") from error


def _read_chat(body: Any) -> Content:
    [choice] = body["choices"]
    places = (choice.get("logprobs") or {}).get("content") or ()
    candidates = [candidate for place in places for candidate in place["top_logprobs"]]
    return replace(
        _chat_content(body["usage"], choice["finish_reason"], choice["message"]["content"]),
        logprobs=_logprobs(places),
        top_texts=[candidate["token"] for candidate in candidates],
        top_logprobs=_logprobs(candidates),
    )


def _logprobs(entries: Any) -> list[float]:
    """As the engine's float32, which a router may write with just enough digits."""
    values: list[float] = np.array([entry["logprob"] for entry in entries], np.float32).tolist()
    return values


def _read_chat_stream(recording: Recording) -> Reply:
    chunks = stream_chunks(recording)
    choices = [(at, choice) for at, chunk in chunks for choice in chunk["choices"]]
    texts = [(at, text) for at, choice in choices if (text := choice["delta"].get("content"))]
    usage, finish_reason = chunks[-1][1]["usage"], choices[-1][1]["finish_reason"]
    content = _chat_content(usage, finish_reason, "".join(text for _, text in texts))
    return Reply(content, [at for at, _ in texts])


def _chat_content(usage: Any, finish_reason: str, text: str) -> Content:
    return Content(usage["prompt_tokens"], usage["completion_tokens"], finish_reason, text)


def _read_cumulative_stream(recording: Recording) -> Reply:
    events = _events_before_done(recording)
    return Reply(_read_generate(msgspec.json.decode(events[-1][1])), [at for at, _ in events])


def stream_chunks(recording: Recording) -> list[tuple[float, Any]]:
    return [(at, msgspec.json.decode(data)) for at, data in _events_before_done(recording)]


def _events_before_done(recording: Recording) -> list[tuple[float, bytes]]:
    *events, (_, last) = timed_events(recording)
    if last != b"[DONE]":
        raise ValueError("the stream does not end with [DONE]")
    return events


def timed_events(recording: Recording) -> Iterator[tuple[float, bytes]]:
    """Each event's data, with the time at which its last byte arrived."""
    unfinished = b""
    for at, piece in recording.pieces:
        *events, unfinished = (unfinished + piece).split(b"\n\n")
        lines = (event.rpartition(b"\n")[2] for event in events)  # after the event's name, if any
        yield from ((at, line[6:]) for line in lines if line.startswith(b"data: "))


def _read_generate(body: Any) -> Content:
    # SMG wraps a single reply in an array.
    [reply] = body if isinstance(body, list) else [body]
    meta = reply["meta_info"]
    experts = meta.get("routed_experts")
    return Content(
        meta["prompt_tokens"],
        meta["completion_tokens"],
        meta["finish_reason"]["type"],
        reply["text"],
        reply["output_ids"],
        [row[0] for row in meta.get("output_token_logprobs") or ()],
        zlib.crc32(experts.encode()) if experts else None,
    )
