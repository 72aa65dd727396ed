"""Sends work to a router over HTTP. Each router gets the same bytes."""

import zlib
from collections.abc import Iterator
from typing import Any

import aiohttp
import msgspec

from benchmark.errors import BenchmarkError
from benchmark.exchange import Ask, Content, Recording, Reply
from benchmark.servers import MODEL_NAME

_HEADERS = {"Content-Type": "application/json"}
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


def open_session(url: str) -> aiohttp.ClientSession:
    # Accept-Encoding would invite a router to spend CPU on compression.
    return aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        headers=_HEADERS,
        skip_auto_headers=["Accept-Encoding"],
    )


async def record(
    http: aiohttp.ClientSession, path: str, request: bytes, into: Recording | None = None
) -> Recording:
    recording = into or Recording()
    try:
        async with http.post(path, data=request) as response:
            if response.status != 200:
                raise BenchmarkError(f"{path} gave {response.status}: {await response.text()}")
            async for piece in response.content.iter_any():
                recording.add(piece)
    except aiohttp.ClientError as error:
        raise BenchmarkError(f"{path} failed: {error!r}") from error
    return recording


class RouterTarget:
    def __init__(self, url: str) -> None:
        self._http = open_session(url)

    async def aclose(self) -> None:
        await self._http.close()

    def encode(self, ask: Ask) -> bytes:
        body = _chat_body(ask) if isinstance(ask.prompt, str) else _generate_body(ask)
        return msgspec.json.encode({"model": MODEL_NAME, "stream": ask.stream, **body})

    async def send(self, ask: Ask, request: bytes, into: Recording | None = None) -> Recording:
        """Give `into` to see the reply while it arrives."""
        path = "/v1/chat/completions" if isinstance(ask.prompt, str) else "/generate"
        return await record(self._http, path, request, into)

    def decode(self, ask: Ask, recording: Recording) -> Reply:
        body = recording.body
        try:
            if ask.stream:
                return _read_chat_stream(recording)
            read = _read_chat if isinstance(ask.prompt, str) else _read_generate
            return Reply(read(msgspec.json.decode(body)), [recording.pieces[-1][0]])
        except (LookupError, TypeError, ValueError, msgspec.DecodeError) as error:
            raise BenchmarkError(f"malformed reply ({error!r}), ending {body[-400:]!r}") from error


def _chat_body(ask: Ask) -> dict[str, Any]:
    body: dict[str, Any] = {
        "messages": [{"role": "user", "content": ask.prompt}],
        "max_tokens": ask.output_tokens,
    }
    if ask.stop:
        body["stop"] = [ask.stop]
    if ask.tools:
        body["tools"] = [_TOOL]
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


def _read_chat(body: Any) -> Content:
    [choice] = body["choices"]
    return _chat_content(body["usage"], choice["finish_reason"], choice["message"]["content"])


def _read_chat_stream(recording: Recording) -> Reply:
    chunks = stream_chunks(recording)
    choices = [(at, choice) for at, chunk in chunks for choice in chunk["choices"]]
    texts = [(at, text) for at, choice in choices if (text := choice["delta"].get("content"))]
    usage, finish_reason = chunks[-1][1]["usage"], choices[-1][1]["finish_reason"]
    content = _chat_content(usage, finish_reason, "".join(text for _, text in texts))
    return Reply(content, [at for at, _ in texts])


def _chat_content(usage: Any, finish_reason: str, text: str) -> Content:
    return Content(usage["prompt_tokens"], usage["completion_tokens"], finish_reason, text)


def stream_chunks(recording: Recording) -> list[tuple[float, Any]]:
    *events, (_, last) = _events(recording)
    if last != b"[DONE]":
        raise ValueError("the stream does not end with [DONE]")
    return [(at, msgspec.json.decode(data)) for at, data in events]


def _events(recording: Recording) -> Iterator[tuple[float, bytes]]:
    """Each event's data, with the time at which its last byte arrived."""
    unfinished = b""
    for at, piece in recording.pieces:
        *events, unfinished = (unfinished + piece).split(b"\n\n")
        yield from ((at, event[6:]) for event in events if event.startswith(b"data: "))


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
