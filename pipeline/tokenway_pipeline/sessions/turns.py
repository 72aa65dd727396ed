"""One request of an agent in a session. It takes the pipeline's one path, with three additions.

`SessionDialect` stands around the request's own dialect, and loads the session. Preparation asks
`_OpenTurn` for the prompt's ids. `_TurnWriter` hears the sample, and records it before the reply
ends.
"""

import asyncio
import time
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tokenway_pipeline.base.errors import FieldError, TokenwayError
from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.lazy_bytes import ReplyBytes
from tokenway_pipeline.base.records import replace
from tokenway_pipeline.dialects.dialect import Dialect
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.formats import CallArguments, CallStart, Content, Piece, Reasoning
from tokenway_pipeline.ports.engine import Extras, LogprobOptions, Logprobs, Rows
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.bodies import Payload
from tokenway_pipeline.preparation.conversation import Conversation
from tokenway_pipeline.preparation.generation import ChatPrompt, Generation
from tokenway_pipeline.preparation.pools import Target
from tokenway_pipeline.preparation.prepared import Request, Sample
from tokenway_pipeline.preparation.prompts import Prompt, PromptTooLongError
from tokenway_pipeline.preparation.tools import Offer
from tokenway_pipeline.processing.writers import OutputListener, ReplyWriter, SampleWriter
from tokenway_pipeline.sessions import Sessions
from tokenway_pipeline.sessions.options import TENSOR_FEATURES, SessionSampling
from tokenway_pipeline.sessions.records import Call, Span, Turn, TurnRows, pack
from tokenway_pipeline.sessions.splicing import Place, make_prompt
from tokenway_pipeline.sessions.trajectories import narrow
from tokenway_pipeline.sessions.tree import Session

# An agent's reply holds none of these.
_TENSOR_FIELDS = (
    *(f"return_{name}" for name in TENSOR_FEATURES),
    "routed_experts_start_len",
    "return_hidden_states",
    "return_outputs_via_store",
)


def turn_alias(session_id: str) -> str:
    """Aborting this id aborts the session's open turns."""
    return f"session:{session_id}"


class SessionDialect(Dialect[Any]):
    """It is made for one request."""

    recalls = True

    def __init__(self, api: Dialect[Any], sessions: Sessions, session_id: str) -> None:
        self.path, self.task, self.relay, self.schemas = api.path, api.task, api.relay, api.schemas
        self.keep_alive = api.keep_alive
        self._api = api
        self._sessions = sessions
        self._id = session_id
        self._model: str | None = None  # A turn that has to wait is decoded before its recall too.

    async def recall(self, request: Request) -> Request:
        tenant = request.tenant.owner
        self._turn = _OpenTurn(await self._sessions.load_for(tenant, self._id), tenant)
        self._model = self._turn.session.header.model
        if self._api.recalls:
            request = await self._api.recall(replace(request, dialect=self._api))
            self._api = request.dialect
        return replace(request, dialect=self, needs_tokens=True, alias=turn_alias(self._id))

    def decode(self, body: bytes) -> Payload:
        return _PayloadForModel(body, self._model) if self._model else self._api.decode(body)

    def routing_key(self, payload: Payload) -> str:
        return self._id

    def read(self, body: Any, audit: Audit) -> Generation:
        return self._turn.settle(self._api.read(body, audit), audit)

    def writer(
        self, body: Any, generation: Generation, model: Model, request: Request
    ) -> ReplyWriter[Any]:
        reply = self._api.writer(body, generation, model, request)
        return _TurnWriter(reply, self._turn, self._sessions)

    def answer(self, fields: dict[str, Any], model: Model, audit: Audit) -> object:
        return self._api.answer(fields, model, audit)

    def error(self, error: TokenwayError, *, in_stream: bool) -> bytes:
        return self._api.error(error, in_stream=in_stream)


class _PayloadForModel(Payload):
    """The session's model outranks the one that the agent names."""

    def __init__(self, body: bytes, model: str) -> None:
        super().__init__(body)
        self._model = model

    def parsed(self) -> dict[str, Any]:
        return super().parsed() | {"model": self._model}

    def get(self, name: str) -> Any:
        return self._model if name == "model" else super().get(name)


class _OpenTurn:
    """A turn on its way through preparation, which calls `prompt` and then `complete`."""

    place: Place
    asked: Sample  # without what only the session wants of the worker

    def __init__(self, session: Session, tenant: str) -> None:
        self.session = session
        self.tenant = tenant

    def settle(self, generation: Generation, audit: Audit) -> Generation:
        header, [chat], [options] = self.session.header, generation.prompts, generation.options
        assert isinstance(chat, ChatPrompt)
        if chat.rendered:
            raise _refusal(chat.rendered.field, "a session makes each prompt's ids itself")
        if options.sampling.n > 1:
            raise _refusal(
                "n", "a session's turn has one reply; send the request again for another"
            )
        if trainer := generation.trainer_fields:
            for name in filter(lambda name: getattr(trainer, name), _TENSOR_FIELDS):
                if name.removeprefix("return_") not in header.tensors:
                    raise _refusal(name, "an agent gets no rows; a session is created with its own")
                audit.warn(name, "the rows are in the session's trajectories, not in this reply")
                generation = replace(
                    generation, trainer_fields=(trainer := trainer.model_copy(update={name: False}))
                )
        for name in header.tensors:
            audit.need(f"return_{name}", TENSOR_FEATURES[name])
        if given := msgspec.json.decode(header.sampling_params):
            options = SessionSampling.model_validate(given).outrank(options, audit)
        return replace(generation, options=[options], session=self)

    def prompt(self, chat: Conversation, offer: Offer, target: Target, audit: Audit) -> Prompt:
        prompt, self.place = make_prompt(self.session, chat, offer, target, audit)
        most = self.session.header.max_seq_len
        if most is not None and len(prompt.ids) >= most:
            raise PromptTooLongError("messages", f"{len(prompt.ids)} tokens", target.model, most)
        return prompt

    def complete(self, sample: Sample) -> Sample:
        header, sampling = self.session.header, sample.sampling
        if header.max_seq_len or sampling.max_new_tokens:
            context = sample.model.context_length
            room = min(context, header.max_seq_len or context) - len(sample.prompt_ids)
            most = room if sampling.max_new_tokens is None else min(room, sampling.max_new_tokens)
            fewest = min(most, sampling.min_new_tokens)
            sampling = replace(sampling, max_new_tokens=most, min_new_tokens=fewest)
        self.asked = sample = replace(sample, sampling=sampling)
        extras = sample.extras
        if header.tensors:
            start = self.place.first_row if "routed_experts" in header.tensors else None
            mask = extras.sampling_mask if extras else None
            extras = Extras(start, "indexer_topk" in header.tensors, None, mask, via_store=False)
        logprobs = sample.logprobs or LogprobOptions()
        return replace(sample, logprobs=logprobs, extras=extras, hides_retraction=True)


class _Recorder:
    """Hears all of a sample's output, and passes on what the agent asked for."""

    def __init__(self, writer: SampleWriter) -> None:
        self.writer = writer
        self.pieces: list[Piece] = []
        self.scored_ids: list[int] = []
        self.logprobs: list[Any] = []
        self.tensors: Mapping[str, Rows] = {}
        self._shows_logprobs = (
            writer.sample.logprobs is not None or writer.sample.extras is not None
        )

    def add(self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None) -> None:
        self.writer.add(pieces, ids, self._note(pieces, logprobs))

    def add_as_events(
        self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None
    ) -> ReplyBytes:
        return self.writer.add_as_events(pieces, ids, self._note(pieces, logprobs))

    def add_tensors(self, tensors: Mapping[str, Rows], store_ref: Mapping[str, Any] | None) -> None:
        self.tensors = tensors

    def _note(self, pieces: Sequence[Piece], logprobs: Logprobs | None) -> Logprobs | None:
        self.pieces += pieces
        if logprobs is not None:
            self.scored_ids += logprobs.ids
            self.logprobs += logprobs.values
        return logprobs if self._shows_logprobs else None

    def text(self, kind: type[Content | Reasoning]) -> str:
        return "".join([piece.text for piece in self.pieces if isinstance(piece, kind)])

    def calls(self) -> list[tuple[Call, str]]:
        calls: dict[int, tuple[Call, list[str]]] = {}
        for piece in self.pieces:
            if isinstance(piece, CallStart):
                calls[piece.index] = Call(piece.id or "", piece.name), []
            elif isinstance(piece, CallArguments):
                calls[piece.index][1].append(piece.text)
        return [(call, "".join(arguments)) for call, arguments in calls.values()]


class _TurnWriter(ReplyWriter[Any]):
    """The API's own writer writes the reply."""

    saves = True

    def __init__(self, reply: ReplyWriter[Any], turn: _OpenTurn, sessions: Sessions) -> None:
        self.samples = reply.samples
        self._reply = reply
        self._turn = turn
        self._sessions = sessions

    def sample_writer(self, sample: Sample) -> Any:
        return self._reply.sample_writer(self._turn.asked)

    def output_for(self, writer: SampleWriter) -> OutputListener:
        self._recorder = _Recorder(writer)  # A sample that starts afresh gets a new one.
        return self._recorder

    def body(self) -> ReplyBytes:
        return self._reply.body()

    def closing_events(self) -> ReplyBytes:
        return self._reply.closing_events()

    def failure_events(self, error: TokenwayError) -> bytes:
        return self._reply.failure_events(error)

    async def save(self) -> None:
        if self._reply.saves:
            await self._reply.save()
        if not self._recorder.writer.completion_tokens:
            return
        header, turn_id, rows = self._turn.session.header, new_id(), b""
        if header.tensors:
            rows = await asyncio.to_thread(self._pack_rows, turn_id)
        await self._sessions.record(header, self._finished_turn(turn_id, len(rows)), rows)

    def _finished_turn(self, turn_id: str, rows_bytes: int) -> Turn:
        place, heard = self._turn.place, self._recorder
        writer = heard.writer
        output = writer.arrived_ids[: writer.completion_tokens]
        is_scored = len(heard.logprobs) == len(output) and None not in heard.logprobs
        if not is_scored or heard.scored_ids != output.tolist():
            raise _incomplete("output_token_logprobs", "a logprob for each token")
        assert writer.finish is not None
        return Turn(
            id=turn_id,
            nonce=self._turn.session.header.nonce,
            reply_id=writer.sample.id,
            created=time.time(),
            parent=place.parent.id if place.parent else None,
            root=place.root,
            setup=place.setup,
            asked=place.history.asked,
            said=place.history.answered(heard.text(Content), heard.text(Reasoning), heard.calls()),
            kept=place.kept,
            prompt=array("I", writer.sample.prompt_ids[place.kept :]).tobytes(),
            output=output.tobytes(),
            logprobs=array("d", heard.logprobs).tobytes(),
            versions=[Span(s.version, s.start, s.end) for s in writer.weight_versions()],
            finish_reason="tool_calls" if writer.ends_with_calls else writer.finish.reason,
            cached_tokens=writer.cached_tokens,
            rows_bytes=rows_bytes,
            tenant=self._turn.tenant,
        )

    def _pack_rows(self, turn_id: str) -> bytes:
        writer, first = self._recorder.writer, self._turn.place.first_row
        end = len(writer.sample.prompt_ids) + writer.completion_tokens - 1
        tensors = {}
        for name in self._turn.session.header.tensors:
            rows = self._recorder.tensors.get(name)
            if rows is None or rows.start > first or rows.start + rows.shape[0] != end:
                raise _incomplete(name, "a row for each new token")
            tensors[name] = narrow(rows, first)
        return pack(TurnRows(turn_id, tensors))


def _refusal(field: str, cause: str) -> FieldError:
    return FieldError(field, cause, code="unsupported_parameter")


def _incomplete(output: str, lacking: str) -> TokenwayError:
    message = f"{output}: the turn is not recorded, since the worker did not return {lacking}"
    return TokenwayError(502, message, param=output, code="output_mismatch")
