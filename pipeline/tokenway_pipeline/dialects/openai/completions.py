"""OpenAI's text completions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tokenway_pipeline.dialects.columns import LOWEST_LOGPROB, token_labels
from tokenway_pipeline.dialects.dialect import Dialect
from tokenway_pipeline.dialects.openai.reading import read_generation
from tokenway_pipeline.dialects.openai.relaying import OpenAIRelay
from tokenway_pipeline.dialects.openai.schemas import CompletionRequest
from tokenway_pipeline.dialects.openai.writing import Envelope, OpenAIChoice, OpenAIReply
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.formats import Piece
from tokenway_pipeline.ports.engine import LogprobOptions, Logprobs, RequestKind
from tokenway_pipeline.preparation.audit import Audit, no_engine_reads
from tokenway_pipeline.preparation.bodies import Fields
from tokenway_pipeline.preparation.generation import Generation, Task, raw_prompts
from tokenway_pipeline.preparation.prepared import Request, Sample
from tokenway_pipeline.processing.writers import ReplyWriter, plain_text

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


_DEFAULT_MAX_TOKENS = 16
_KIND = "text_completion"


class CompletionsRelay(OpenAIRelay):
    schema = CompletionRequest
    prompt_fields = ("prompt",)
    ids_field = "prompt"
    token_ids_key = "token_ids"

    def wants_prompt_logprobs(self, fields: Fields) -> bool:
        return fields.is_on("echo") and fields.is_set("logprobs")

    def empty_choice(self, *, stream: bool) -> tuple[str, dict[str, Any]]:
        return _KIND, {"text": ""}


class CompletionsDialect(Dialect[CompletionRequest]):
    path = "/v1/completions"
    task = Task.GENERATE
    relay = CompletionsRelay()
    schemas = (CompletionRequest,)
    summary = "OpenAI's completion"
    streams = True

    def read(self, body: CompletionRequest, audit: Audit) -> Generation:
        if body.best_of not in (None, 1, body.n):
            raise no_engine_reads("best_of")
        logprobs = None
        if body.logprobs is not None:
            logprobs = LogprobOptions(prompt_start=0 if body.echo else None, top=body.logprobs)
        return read_generation(
            body,
            raw_prompts(body.prompt, "prompt", add_special_tokens=body.add_special_tokens),
            logprobs,
            audit,
            kind=RequestKind.COMPLETION,
            id_prefix="cmpl",
            default_length=_DEFAULT_MAX_TOKENS,
        )

    def writer(
        self, body: CompletionRequest, generation: Generation, model: Model, request: Request
    ) -> ReplyWriter[Any]:
        envelope = Envelope(body, generation.id, _KIND, model, request.arrived)
        return OpenAIReply(envelope, partial(CompletionChoice, echo=body.echo))


class CompletionChoice(OpenAIChoice):
    def __init__(self, sample: Sample, envelope: Envelope, *, echo: bool) -> None:
        super().__init__(sample, envelope)
        self._echo = echo
        self._texts: list[str] = []
        self._logprobs: list[Logprobs] = []
        self._offset = 0  # in the choice's text, of the next token

    def add(self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None) -> None:
        if pieces:
            self._texts.append(plain_text(pieces))
        if self._records:
            self._record(ids, logprobs)
        if logprobs is not None and logprobs.ids:
            self._logprobs.append(logprobs)

    def events(self) -> bytes:
        if self._texts or self._logprobs or self._ids or self.finish is not None:
            event = self._envelope.event(self.whole())
            return self._with_usage(event) if self._shows_usage else event
        return b""

    def whole(self) -> dict[str, Any]:
        columns: dict[str, list[Any]] = {
            name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }
        if self._echo:
            self._echo = False
            self._texts.insert(0, self._prompt_text())
            if self.prompt_logprobs is not None:
                self._write(self.prompt_logprobs, columns, limit=len(self._texts[0]))
            self._offset = len(self._texts[0])
        for logprobs in self._logprobs:
            self._write(logprobs, columns)
        text = "".join(self._texts)
        self._texts, self._logprobs = [], []
        return {
            "index": self.sample.index,
            "text": text,
            "logprobs": None if self.sample.logprobs is None else columns,
            **self._ending(),
            **self._additions("token_ids"),
        }

    def _prompt_text(self) -> str:
        sample = self.sample
        return sample.prompt_text or sample.model.tokenizer.decode(
            sample.prompt_ids, skip_special_tokens=sample.stops.skip_special_tokens
        )

    def _write(
        self, logprobs: Logprobs, columns: dict[str, list[Any]], limit: int | None = None
    ) -> None:
        tokenizer = self.sample.model.tokenizer
        name = token_labels(tokenizer).distinct_text
        hidden = tokenizer.special_tokens if self.sample.stops.skip_special_tokens else {}
        tops = iter(logprobs.top)
        for value, token_id in zip(logprobs.values, logprobs.ids, strict=False):
            values, ids = next(tops, ([], []))
            top = {name[i]: max(LOWEST_LOGPROB, v) for v, i in zip(values, ids, strict=False)}
            columns["tokens"].append(name[token_id])
            columns["token_logprobs"].append(None if value is None else max(LOWEST_LOGPROB, value))
            columns["top_logprobs"].append(None if value is None else top)
            columns["text_offset"].append(min(self._offset, limit or self._offset))
            # An echoed prompt shows the special tokens that the client wrote in it.
            written = limit and self._texts[0].startswith(name[token_id], self._offset)
            if written or token_id not in hidden:
                piece = tokenizer.piece(token_id)
                # SentencePiece puts a space of its own before a text, and after a special token.
                if limit and not self._texts[0].startswith(" ", self._offset):
                    piece = piece.removeprefix(b" ")
                self._offset += len(piece.translate(None, _CONTINUATION_BYTES))
