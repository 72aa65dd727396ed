"""Reads the events of a streamed `/generate`, and decodes of each only what is new in it.

By default an event repeats the whole output so far, and in either mode the prompt's logprobs.
Decoding each in full would cost the square of the output's length. So the reader remembers how
many bytes of each growing value it has seen, and cuts those out before the JSON parser starts.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from tokenway_pipeline.base.errors import WorkerError

_OUTPUT_COLUMNS = (
    "output_token_logprobs",
    "output_top_logprobs",
    "output_token_ids_logprobs",
    "output_token_sampling_mask",
    "output_token_sampling_logprobs",
)
_ALWAYS_REPEATED = (
    "input_token_logprobs",
    "input_top_logprobs",
    "input_token_ids_logprobs",
    "hidden_states",
)
_TOP_LEVEL = ("text", "output_ids")
# A quote inside a JSON string is escaped, so generated text holds no such key.
_KEY = b'"(%b)": ?["[]'
_REPEATED_KEY = re.compile(_KEY % "|".join(_ALWAYS_REPEATED).encode())
_GROWING_KEY = re.compile(
    _KEY % "|".join([*_TOP_LEVEL, *_OUTPUT_COLUMNS, *_ALWAYS_REPEATED]).encode()
)
_TAIL_BYTES = 32  # of what was seen, which the next event must have in the same place
_NULL = Raw(b"null")


class FinishReason(msgspec.Struct, gc=False):
    type: str
    matched: Any = None
    message: str | None = None
    status_code: int | None = None


class Span(msgspec.Struct, gc=False):
    version: str | int
    start: int
    end: int


class Meta(msgspec.Struct, gc=False):
    """A request that was aborted in the queue has few of these."""

    finish_reason: FinishReason | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    weight_version: str | int | None = None
    weight_versions: list[Span] | None = None
    output_token_logprobs: Raw = _NULL
    output_top_logprobs: Raw = _NULL
    output_token_ids_logprobs: Raw = _NULL
    output_token_sampling_mask: Raw = _NULL
    output_token_sampling_logprobs: Raw = _NULL
    input_token_logprobs: Raw = _NULL
    input_top_logprobs: Raw = _NULL
    input_token_ids_logprobs: Raw = _NULL
    hidden_states: Raw = _NULL
    routed_experts: bytes | None = None
    indexer_topk: bytes | None = None
    indexer_topk_num_layers: int | None = None


class Event(msgspec.Struct, gc=False):
    text: Raw = _NULL
    output_ids: Raw = _NULL
    meta_info: Meta | None = None
    error: Any = None


decode_event = msgspec.json.Decoder(Event).decode


class EventReader:
    __slots__ = ("_key", "_pending", "_seen")

    def __init__(self, *, is_cumulative: bool) -> None:
        self._key = _GROWING_KEY if is_cumulative else _REPEATED_KEY
        self._pending: list[bytes] = []
        # By key: how many bytes were between its brackets or quotes, and the last of them.
        self._seen: dict[str, tuple[int, bytes]] = {}

    def lines(self, data: bytes) -> Iterator[bytes]:
        """The whole lines that hold an event. SGLang writes each event on one."""
        start = 0
        while (end := data.find(b"\n", start)) >= 0:
            line, start = data[start:end], end + 1
            if self._pending:
                line, self._pending = b"".join([*self._pending, line]), []
            if line.startswith((b"data: {", b"data:{")):
                yield line
        if start < len(data):
            self._pending.append(data[start:])

    def read(self, line: bytes) -> Event:
        """The event, less what earlier ones held. Raises `ValueError` or `WorkerError`."""
        kept, places, copied = [], {}, len(b"data:")
        at = copied
        while found := self._key.search(line, at):
            name, at = found[1].decode(), found.end()
            skipped = self._repeated_bytes(name, line, at)
            places[name] = at, skipped
            if skipped:
                kept.append(line[copied:at])
                at = copied = at + skipped
        event = decode_event(b"".join([*kept, line[copied:]]))
        for name, (start, skipped) in places.items():
            value = getattr(event if name in _TOP_LEVEL else event.meta_info, name, _NULL)
            end = start + skipped + len(value) - len(b"[]")
            self._seen[name] = end - start, line[max(start, end - _TAIL_BYTES) : end]
        return event

    def _repeated_bytes(self, name: str, line: bytes, start: int) -> int:
        length, tail = self._seen.get(name, (0, b""))
        if not length:
            return 0
        end = start + length
        if line.endswith(tail, start, end):
            following = line[end : end + 1]
            if name == "text" or following == b"]":
                return length
            if following == b",":
                return length + 1
        if name == "output_ids" or name in _OUTPUT_COLUMNS:
            raise WorkerError(502, f"the worker's stream took back some of its {name}")
        return 0  # Text is trimmed at a stop, for example.
