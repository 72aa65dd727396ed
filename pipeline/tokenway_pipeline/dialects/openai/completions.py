"""OpenAI's text completions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any

from tokenway_pipeline.base.json import encode_lazily, lazy_array
from tokenway_pipeline.base.lazy_bytes import PIECE_NUMBERS, ReplyBytes, slices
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
_OFFSET_COST = 4  # placing a token takes as long as writing this many numbers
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
        self._texts = [self._prompt_text()] if echo else []
        self._has_news = False
        self._logprobs: list[Logprobs] = []
        self._offsets: list[list[int]] = []  # of the tokens of each of those
        self._offset = len(self._texts[0]) if echo else 0  # in the text, of the next token

    def add(self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None) -> None:
        if pieces:
            self._texts.append(plain_text(pieces))
            self._has_news = True
        if self._records:
            self._record(ids, logprobs)
        if logprobs is not None and logprobs.ids:
            offsets, self._offset = self._place(logprobs.ids[: len(logprobs.values)], self._offset)
            self._logprobs.append(logprobs)
            self._offsets.append(offsets)
            self._has_news = True

    def events(self) -> ReplyBytes:
        if not (self._has_news or self._ids or self.finish is not None):
            return b""
        if self._echo:
            return self._long_event(self.whole())
        event = self._envelope.event(self.whole())
        return self._with_usage(event) if self._shows_usage else event

    def whole(self) -> dict[str, Any]:
        columns = None if self.sample.logprobs is None else self._take_columns()
        text = "".join(self._texts)
        self._texts, self._echo, self._has_news = [], False, False
        return {
            "index": self.sample.index,
            "text": text,
            "logprobs": columns,
            **self._ending(),
            **self._additions("token_ids"),
        }

    def _long_event(self, choice: dict[str, Any]) -> ReplyBytes:
        after = self._envelope.after_choice
        after = self._with_usage(after) if self._shows_usage else after
        return self._envelope.before_choice + encode_lazily(choice) + after

    def _prompt_text(self) -> str:
        sample = self.sample
        return sample.prompt_text or sample.model.tokenizer.decode(
            sample.prompt_ids, skip_special_tokens=sample.stops.skip_special_tokens
        )

    def _take_columns(self) -> dict[str, object]:
        assert self.sample.logprobs is not None
        each = 1 + self.sample.logprobs.top
        name = token_labels(self.sample.model.tokenizer).distinct_text
        parts, self._logprobs = self._logprobs, []
        offsets: Iterable[list[int]]
        offsets, self._offsets = self._offsets, []
        if self._echo and (prompt := self.prompt_logprobs) is not None:
            parts.insert(0, prompt)
            offsets = chain(self._prompt_offsets(prompt, self._texts[0]), offsets)
        counts = [min(len(part.values), len(part.ids)) for part in parts]
        runs = [(p, run) for p, n in zip(parts, counts, strict=True) for run in slices(n, each)]
        join = lazy_array if sum(counts) * each > PIECE_NUMBERS else _joined
        return {
            "tokens": join([name[i] for i in part.ids[run]] for part, run in runs),
            "token_logprobs": join(_finite(part.values[run]) for part, run in runs),
            "top_logprobs": join(_likeliest(part, run, name) for part, run in runs),
            "text_offset": join(offsets),
        }

    def _prompt_offsets(self, logprobs: Logprobs, text: str) -> Iterator[list[int]]:
        offset = 0
        for run in slices(min(len(logprobs.values), len(logprobs.ids)), _OFFSET_COST):
            offsets, offset = self._place(logprobs.ids[run], offset, text)
            yield offsets

    def _place(self, ids: list[int], offset: int, echoed: str = "") -> tuple[list[int], int]:
        """Where each token starts in the text, and where the next will."""
        tokenizer, offsets = self.sample.model.tokenizer, []
        name = token_labels(tokenizer).distinct_text
        hidden = tokenizer.special_tokens if self.sample.stops.skip_special_tokens else {}
        for token_id in ids:
            offsets.append(min(offset, len(echoed) or offset))
            # An echoed prompt shows the special tokens that the client wrote in it.
            if token_id not in hidden or (echoed and echoed.startswith(name[token_id], offset)):
                piece = tokenizer.piece(token_id)
                # SentencePiece puts a space of its own before a text, and after a special token.
                if echoed and not echoed.startswith(" ", offset):
                    piece = piece.removeprefix(b" ")
                offset += len(piece.translate(None, _CONTINUATION_BYTES))
        return offsets, offset


def _joined(runs: Iterable[Sequence[object]]) -> list[object]:
    return list(chain.from_iterable(runs))


def _finite(values: Sequence[float | None]) -> list[float | None]:
    return [None if value is None else max(LOWEST_LOGPROB, value) for value in values]


def _likeliest(logprobs: Logprobs, run: slice, name: Mapping[int, str]) -> list[object]:
    rows = chain(logprobs.top[run], repeat(((), ())))
    return [
        None
        if own is None
        else {name[i]: max(LOWEST_LOGPROB, v) for v, i in zip(*row, strict=False)}
        for own, row in zip(logprobs.values[run], rows, strict=False)
    ]
