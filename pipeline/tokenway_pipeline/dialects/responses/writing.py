"""Writes a response: whole, or as the events that add up to the same object."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate
from typing import Any

from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.dialects.columns import DONE, LogprobEntry, logprob_entries
from tokenway_pipeline.dialects.dialect import openai_error
from tokenway_pipeline.dialects.responses.output import CALLS, Events, Item, Message, Thought
from tokenway_pipeline.dialects.responses.request import Json, ResponsesRequest
from tokenway_pipeline.dialects.responses.storing import output_id
from tokenway_pipeline.dialects.responses.tools import Toolbox
from tokenway_pipeline.model.formats import CallArguments, CallStart, Content, Piece, Reasoning
from tokenway_pipeline.ports.engine import Finish, Logprobs
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.token_bytes import read_token_bytes
from tokenway_pipeline.processing.writers import ReplyWriter, SampleWriter

_INCOMPLETE = {"length": "max_output_tokens", "abort": "aborted"}
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
_SAMPLING_FIELDS = ("temperature", "top_p", "frequency_penalty", "presence_penalty")


class OutputWriter(SampleWriter):
    """Begins an item wherever the kind of piece changes."""

    def __init__(
        self, sample: Sample, request: ResponsesRequest, fields: Json, toolbox: Toolbox
    ) -> None:
        super().__init__(sample)
        self.items: list[Json] = []
        self.stream = Events(is_stream=request.stream)
        self._fields = fields
        self._toolbox = toolbox
        self._packs_reasoning = "reasoning.encrypted_content" in request.include
        self._scores = None if sample.logprobs is None else _TextLogprobs(sample)
        self._item = Item()
        self._kind: type | None = None  # of the pieces that the open item takes
        self._flowing: type | None = None  # the same, if each is sent as it is

    def add(self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None) -> None:
        if self._scores and logprobs:
            self._scores.add(logprobs)
        for piece in pieces:
            if isinstance(piece, CallStart):
                tool = self._toolbox.called(piece.name)
                self._open(CALLS[tool.kind](tool, piece.id), CallArguments)
                continue
            if type(piece) is not self._kind:
                is_thought = isinstance(piece, Reasoning)
                item = Thought(is_packed_too=self._packs_reasoning) if is_thought else Message()
                self._open(item, type(piece))
            entries = None
            if self._scores and not isinstance(piece, CallArguments):
                entries = self._scores.take(piece.text, is_last=piece is pieces[-1])
            if entries is not None and isinstance(self._item, Message):
                self._item.write_scored(piece.text, entries)
            else:
                self._item.write(piece.text)

    def add_as_events(
        self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None
    ) -> bytes:
        if len(pieces) == 1 and type(piece := pieces[0]) is self._flowing:
            text: str = piece.text  # type: ignore[union-attr]
            item, stream = self._item, self.stream
            item.texts.append(text)
            stream.count = (number := stream.count) + 1
            return item.frame % (number, encode(text))
        self.add(pieces, ids, logprobs)
        return self.stream.take()

    def close(self, finish: Finish) -> None:
        super().close(finish)
        is_whole = finish.reason == "stop"
        if self._kind is CallArguments and self.parser:
            is_whole |= self.parser.calls_complete
        if self._kind is None and is_whole:
            self._open(Message(), Content)
        self.close_item("completed" if is_whole else "incomplete")

    def events(self) -> bytes:
        return self.stream.take()

    def close_item(self, status: str) -> None:
        """Before the first item, it announces the response."""
        if self._kind is not None:
            self.items.append(self._item.close(status))
            self._kind = self._flowing = None
        elif not self.stream.count:
            self._fields.update({name: getattr(self.sampling, name) for name in _SAMPLING_FIELDS})
            _announce(self.stream, self._fields)

    def _open(self, item: Item, kind: type) -> None:
        self.close_item("completed")
        index = len(self.items)
        item.open(self.stream, output_id(item.id_prefix, self._fields["id"], index), index)
        self._item, self._kind = item, kind
        self._flowing = kind if item.frame and self._scores is None else None


class _TextLogprobs:
    """Finds the tokens of each piece. Those of markers and calls belong to no text."""

    def __init__(self, sample: Sample) -> None:
        self._tokenizer = sample.model.tokenizer
        self._bytes_of = read_token_bytes(self._tokenizer, sample.stops).table
        self._markers = [marker.encode() for marker in sample.stops.format_markers]
        self._unread = bytearray()
        self._read = 0  # bytes before those
        self._entries: list[LogprobEntry] = []
        self._ends = [0]  # in bytes: where the output begins, and where each token ends
        self._taken = 0

    def add(self, logprobs: Logprobs) -> None:
        tokens = [self._bytes_of[token_id] for token_id in logprobs.ids]
        self._entries += logprob_entries(logprobs, self._tokenizer)
        self._ends += accumulate(map(len, tokens), initial=self._ends.pop())
        self._unread += b"".join(tokens)

    def take(self, text: str, *, is_last: bool) -> list[LogprobEntry]:
        """A token that reaches into two pieces goes with the first."""
        unread, wanted = bytes(self._unread), text.encode()
        for marker in self._markers:
            if marker not in wanted:
                unread = unread.replace(marker, bytes(len(marker)))
        start = unread.rfind(wanted) if is_last else unread.find(wanted)
        # Bytes that are no character do not stand in the text as they came.
        start, end = (0, len(unread)) if start < 0 else (start, start + len(wanted))
        first = max(self._taken, bisect_right(self._ends, self._read + start) - 1)
        del self._unread[:end]
        self._read += end
        self._taken = bisect_left(self._ends, self._read)
        return self._entries[first : self._taken]


class ResponseWriter(ReplyWriter[OutputWriter]):
    def __init__(
        self,
        request: ResponsesRequest,
        response_id: str,
        model_name: str,
        toolbox: Toolbox,
        save: Callable[[Json], Awaitable[bool]] | None,
    ) -> None:
        super().__init__()
        self.saves = save is not None
        self._request = request
        self._toolbox = toolbox
        self._fields = _opening_fields(request, response_id, model_name, stores=self.saves)
        self._save = save
        self._final: Json | None = None

    def sample_writer(self, sample: Sample) -> OutputWriter:
        return OutputWriter(sample, self._request, self._fields, self._toolbox)

    async def save(self) -> None:
        assert self._save is not None
        response = self._finished()
        response["store"] = await self._save(response)

    def body(self) -> bytes:
        return encode(self._finished())

    def closing_events(self) -> bytes:
        response, stream = self._finished(), self.samples[0].stream
        stream.emit(f"response.{response['status']}", response=response)
        return stream.take() + DONE

    def failure_events(self, error: TokenwayError) -> bytes:
        if not self._request.stream:
            return b""
        if output := self.samples.get(0):
            output.close_item("incomplete")
            stream, items = output.stream, output.items
        else:
            stream, items = Events(is_stream=True), []
            _announce(stream, self._fields)
        # The specification nests the error, and the SDK's type has its fields at the top.
        details = openai_error(error)["error"]
        flat = {key: details[key] for key in ("code", "message", "param")}
        stream.emit("error", error=details, **flat)
        code = _FAILURE_CODES.get(error.status, "server_error")
        failure = {"status": "failed", "error": {"code": code, "message": error.message}}
        response = self._fields | failure | {"output": items, "store": False}
        stream.emit("response.failed", response=response)
        return stream.take() + DONE

    def _finished(self) -> Json:
        if self._final is None:
            output = self.samples[0]
            assert output.finish is not None
            self._final = self._fields | {"output": output.items, "usage": _usage(output)}
            if reason := _INCOMPLETE.get(output.finish.reason):
                self._final |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
            else:
                self._final |= {"status": "completed", "completed_at": int(time.time())}
        return self._final


def _announce(stream: Events, fields: Json) -> None:
    stream.emit("response.created", response=fields)
    stream.emit("response.in_progress", response=fields)


def _usage(output: OutputWriter) -> Json:
    return {
        "input_tokens": output.prompt_tokens,
        "input_tokens_details": {"cached_tokens": output.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens() or 0},
        "total_tokens": output.prompt_tokens + output.completion_tokens,
    }


def _opening_fields(
    request: ResponsesRequest, response_id: str, model_name: str, *, stores: bool
) -> Json:
    """The response before it has output. The specification wants every key, even for a null."""
    reasoning, text, choice = request.reasoning, request.text, request.tool_choice
    text_fields: Json = {"format": text.format if text else {"type": "text"}}
    if text and text.format["type"] == "json_schema":
        text_fields["format"] = _filled(text.format, name="", description=None, strict=False)
    if text and text.verbosity:
        text_fields["verbosity"] = text.verbosity
    if isinstance(choice, dict) and choice["type"] == "allowed_tools":
        choice = _filled(choice, mode="auto")
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "status": "in_progress",
        "incomplete_details": None,
        "error": None,
        "model": request.model or model_name,
        "output": [],
        "usage": None,
        "previous_response_id": request.previous_response_id,
        "instructions": request.instructions,
        "tools": list(map(_shown_tool, request.tools)),
        "tool_choice": choice,
        "parallel_tool_calls": request.parallel_tool_calls,
        "text": text_fields,
        "reasoning": {"effort": reasoning and reasoning.effort, "summary": None},
        "temperature": 1.0,
        "top_p": 1.0,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "top_logprobs": request.top_logprobs,
        "max_output_tokens": request.max_output_tokens,
        "max_tool_calls": request.max_tool_calls,
        "truncation": "disabled",
        "store": stores,
        "background": False,
        "service_tier": "default",
        "metadata": request.metadata or {},
        "prompt_cache_key": request.prompt_cache_key,
        "safety_identifier": request.safety_identifier,
        "user": request.user,
    }


def _shown_tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "function"):
        return tool
    return _filled(tool, type="function", description=None, parameters=None, strict=False)


def _filled(given: Json, **defaults: Any) -> Json:
    return given | {key: value for key, value in defaults.items() if given.get(key) is None}
