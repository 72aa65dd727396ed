"""One choice of a text completion."""

from typing import Any

from tokenway_pipeline.engine import Logprobs
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.chat import LOWEST_LOGPROB
from tokenway_pipeline.processing.openai import Envelope, OpenAIChoice
from tokenway_pipeline.processing.token_labels import token_labels

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class CompletionChoice(OpenAIChoice):
    def __init__(self, sample: Sample, envelope: Envelope, *, echo: bool) -> None:
        super().__init__(sample, envelope)
        self._echo = echo
        self._texts: list[str] = []
        self._logprobs: list[Logprobs] = []
        self._offset = 0  # in the choice's text, of the next token

    def add(self, text: str, ids: list[int], logprobs: Logprobs | None) -> None:
        if text:
            self._texts.append(text)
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
                self._offset += len(tokenizer.piece(token_id).translate(None, _CONTINUATION_BYTES))
