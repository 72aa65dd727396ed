"""OpenAI's chat completions."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from tokenway_pipeline.base.errors import FieldError
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.base.lazy_bytes import ReplyBytes
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.dialects.columns import JsonColumn, LogprobEntry, logprob_entries
from tokenway_pipeline.dialects.dialect import Dialect
from tokenway_pipeline.dialects.openai.reading import read_generation
from tokenway_pipeline.dialects.openai.relaying import OpenAIRelay
from tokenway_pipeline.dialects.openai.schemas import ChatRequest
from tokenway_pipeline.dialects.openai.writing import Envelope, OpenAIChoice, OpenAIReply
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.formats import CallArguments, CallStart, Content, Piece, Reasoning
from tokenway_pipeline.ports.engine import LogprobOptions, Logprobs, RequestKind
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.bodies import Fields, Payload
from tokenway_pipeline.preparation.generation import ChatPrompt, Generation, RawPrompt, Task
from tokenway_pipeline.preparation.prepared import Prepared, Request, Sample
from tokenway_pipeline.processing.writers import ReplyWriter
from tokenway_pipeline.relay.job import RelayJob

# SGLang's clients read this as an attribute, which OpenAI's library gives only to fields it got.
_NO_REASONING: dict[str, Any] = {"reasoning_content": None}
_PROSE_FIELDS = {Reasoning: "reasoning_content", Content: "content"}
# SGLang's name for a choice's ids, and vLLM's. Trainers read one or the other.
_IDS_KEYS = ("response_token_ids", "token_ids")
_SGLANG_IDS = re.compile(rb'"response_token_ids"\s*:\s*(?=\[)')


class ChatRelay(OpenAIRelay):
    schema = ChatRequest
    token_ids_key = "response_token_ids"
    events_without_tokens = 2  # the role, and the finish

    def has_media(self, fields: Fields) -> bool:
        return super().has_media(fields) or b'_url"' in bytes(fields.raw.get("messages", b""))

    def amend(self, relay: RelayJob, pieces: list[bytes]) -> list[bytes]:
        """Gives SGLang's ids under vLLM's name too."""
        if self.token_ids_key not in relay.outputs or any(b'"token_ids"' in p for p in pieces):
            return pieces
        amended: list[bytes] = []
        ids: bytes | None = None  # so far, of a list that has not ended
        for piece in pieces:
            at = 0
            while at < len(piece):
                if ids is None:
                    found = _SGLANG_IDS.search(piece, at)
                    end, ids = (found.end(), b"") if found else (len(piece), None)
                    amended.append(piece[at:end])
                else:
                    end = piece.find(b"]", at) + 1 or len(piece)
                    ids += piece[at:end]
                    if ids.endswith(b"]"):
                        amended.append(b'%b,"token_ids":%b' % (ids, ids))
                        ids = None
                at = end
        return amended if ids is None else pieces

    def empty_choice(self, *, stream: bool) -> tuple[str, dict[str, Any]]:
        return _kind(stream), {
            "delta" if stream else "message": {"role": "assistant", "content": ""}
        }


class ChatDialect(Dialect[ChatRequest]):
    path = "/v1/chat/completions"
    task = Task.GENERATE
    relay = ChatRelay()
    schemas = (ChatRequest,)
    summary = "OpenAI's chat completion"
    streams = True
    history_field = "messages"

    def read(self, body: ChatRequest, audit: Audit) -> Generation:
        if body.top_logprobs and not body.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        prompt = ChatPrompt(
            body,
            rendered=None if body.input_ids is None else RawPrompt(body.input_ids, "input_ids"),
            parallel_tool_calls=body.parallel_tool_calls,
            separate_reasoning=body.separate_reasoning,
        )
        logprobs = LogprobOptions(top=body.top_logprobs) if body.logprobs else None
        return read_generation(
            body, [prompt], logprobs, audit, kind=RequestKind.CHAT, id_prefix="chatcmpl"
        )

    def as_relay(self, request: Request, payload: Payload, pool: Pool) -> Prepared:
        fields = payload.fields()
        for name in ("return_token_ids", "return_prompt_token_ids"):
            if fields.is_on(name) and fields.is_on("stream") and _only_sglang_relays(pool):
                cause = "SGLang's server does not stream a chat's ids; give --tokenize-in-router"
                raise FieldError(name, cause, code="unsupported_parameter")
        return super().as_relay(request, payload, pool)

    def writer(
        self, body: ChatRequest, generation: Generation, model: Model, request: Request
    ) -> ReplyWriter[Any]:
        envelope = Envelope(body, generation.id, _kind(body.stream), model, request.arrived)
        is_for_a_trainer = body.return_meta_info or body.input_ids is not None
        return OpenAIReply(envelope, partial(ChatChoice, always_has_content=is_for_a_trainer))


def _only_sglang_relays(pool: Pool) -> bool:
    return all(Feature.SGLANG_HTTP in worker.profile.features for worker in pool.relay_workers)


def _kind(stream: bool) -> str:
    return "chat.completion.chunk" if stream else "chat.completion"


class ChatChoice(OpenAIChoice):
    def __init__(self, sample: Sample, envelope: Envelope, *, always_has_content: bool) -> None:
        super().__init__(sample, envelope)
        self._always_has_content = always_has_content
        self._pieces: list[Piece] = []
        self._logprobs = None if sample.logprobs is None else JsonColumn()
        self._has_new_logprobs = self._is_open = False
        self._gathers = self._records or self._shows_usage
        # The bytes around a piece's text in its event: by its kind, or by its call's index.
        self._frames: dict[type | int, tuple[bytes, bytes]] = {}

    def add(self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None) -> None:
        self._pieces += pieces
        if self._records:
            self._record(ids, logprobs)
        if logprobs is not None and self._logprobs is not None and ids:
            self._logprobs.extend(self._entries(logprobs))
            self._has_new_logprobs = True

    def add_as_events(
        self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None
    ) -> ReplyBytes:
        """Text alone, once the stream has opened, need not be gathered first."""
        if self._is_open and logprobs is None and not self._gathers:
            return self._piece_events(pieces)
        return super().add_as_events(pieces, ids, logprobs)

    def events(self) -> bytes:
        events = b""
        if not self._is_open:
            events = self._event({"role": "assistant", "content": ""}, **self._take_prompt_ids())
        pieces, self._pieces, self._is_open = self._pieces, [], True
        if self._has_new_logprobs or self._ids:
            delta = _delta(pieces) or ({} if self.parser else {"content": ""})
            ids, self._ids = dict.fromkeys(_IDS_KEYS if self._ids else (), self._ids), []
            events += self._event(delta, self._take_logprobs(), **ids)
        else:
            events += self._piece_events(pieces)
        if self.finish is not None:
            events += self._event(self._hidden_states(), None, **self._ending())
        return self._with_usage(events) if self._shows_usage else events

    def whole(self) -> dict[str, Any]:
        message = _delta(self._pieces)
        for call in message.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in message and not self._always_has_content else ""
        return {
            "index": self.sample.index,
            "message": {"role": "assistant", **_NO_REASONING, "content": content, **message},
            "logprobs": self._take_logprobs(),
            **self._ending(),
            **self._additions(*_IDS_KEYS),
        }

    def _ending(self) -> dict[str, Any]:
        if self.ends_with_calls:
            return {"finish_reason": "tool_calls", "matched_stop": None}
        return super()._ending()

    def _piece_events(self, pieces: Sequence[Piece]) -> bytes:
        events = b""
        for piece in pieces:
            if isinstance(piece, CallStart):
                events += self._event(_delta([piece]))
                continue
            key = piece.index if isinstance(piece, CallArguments) else type(piece)
            events += encode(piece.text).join(self._frames.get(key) or self._add_frame(key, piece))
        return events

    def _add_frame(
        self, key: type | int, piece: Content | Reasoning | CallArguments
    ) -> tuple[bytes, bytes]:
        before, _, after = self._event(_delta([replace(piece, text="")])).rpartition(b'""')
        frame = self._frames[key] = (before, after)
        return frame

    def _event(self, delta: dict[str, Any], logprobs: object = None, **others: Any) -> bytes:
        choice = {"index": self.sample.index, "delta": _NO_REASONING | delta, "logprobs": logprobs}
        return self._envelope.event(choice | {"finish_reason": None} | others)

    def _take_logprobs(self) -> dict[str, Any] | None:
        self._has_new_logprobs = False
        if self._logprobs is None:
            return None
        return {"content": self._logprobs.take(), "refusal": None}

    def _entries(self, logprobs: Logprobs) -> list[LogprobEntry]:
        # The flat form takes the place of the candidates, which are what makes a reply large.
        meta = self._envelope.meta
        with_top = not (meta and meta.flat_output_top)
        return logprob_entries(logprobs, self.sample.model.tokenizer, with_top=with_top)


def _delta(pieces: Sequence[Piece]) -> dict[str, Any]:
    """The parser has joined neighbours of one kind, so the pieces are few."""
    delta: dict[str, Any] = {}
    calls: dict[int, dict[str, Any]] = {}
    for piece in pieces:
        if isinstance(piece, CallStart):
            function = {"name": piece.name, "arguments": ""}
            start = {"index": piece.index, "id": piece.id, "type": "function"}
            calls[piece.index] = start | {"function": function}
        elif isinstance(piece, CallArguments):
            blank = {"index": piece.index, "function": {"arguments": ""}}
            calls.setdefault(piece.index, blank)["function"]["arguments"] += piece.text
        else:
            field = _PROSE_FIELDS[type(piece)]
            delta[field] = delta.get(field, "") + piece.text
    return delta | {"tool_calls": list(calls.values())} if calls else delta
