"""One choice of a chat completion."""

from itertools import zip_longest
from typing import Any

import msgspec

from tokenway_pipeline.engine import Logprobs
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.choice import encode
from tokenway_pipeline.processing.json_column import JsonColumn
from tokenway_pipeline.processing.openai import Envelope, OpenAIChoice
from tokenway_pipeline.processing.token_labels import token_labels

# What OpenAI writes for a token that cannot occur, since JSON has no infinity.
LOWEST_LOGPROB = -9999.0
# SGLang's clients read this as an attribute, which OpenAI's library gives only to fields it got.
_NO_REASONING: dict[str, Any] = {"reasoning_content": None}


class _Candidate(msgspec.Struct, gc=False):
    token: str
    logprob: float
    bytes: msgspec.Raw


class _Entry(_Candidate, gc=False):
    top_logprobs: list[_Candidate]


class ChatChoice(OpenAIChoice):
    def __init__(self, sample: Sample, envelope: Envelope) -> None:
        super().__init__(sample, envelope)
        self._texts: list[str] = []
        self._logprobs = None if sample.logprobs is None else JsonColumn()
        self._has_new_logprobs = False
        self._before_text = self._after_text = b""
        self._gathers = self._records or self._shows_usage

    def add(self, text: str, ids: list[int], logprobs: Logprobs | None) -> None:
        if text:
            self._texts.append(text)
        if self._records:
            self._record(ids, logprobs)
        if logprobs is not None and self._logprobs is not None and ids:
            self._logprobs.extend(self._entries(logprobs))
            self._has_new_logprobs = True

    def add_as_events(self, text: str, ids: list[int], logprobs: Logprobs | None) -> bytes:
        """Text alone, once the stream has opened, need not be gathered first."""
        if self._before_text and logprobs is None and not self._gathers:
            return self._text_events(text) if text else b""
        return super().add_as_events(text, ids, logprobs)

    def events(self) -> bytes:
        events = b"" if self._before_text else self._open()
        if self._has_new_logprobs:
            events += self._event(self._take_delta(), self._take_logprobs())
        elif self._texts:
            events += self._text_events(self._take_text())
        if self.finish is not None:
            events += self._event(self._hidden_states(), None, self._ending())
        return self._with_usage(events) if self._shows_usage else events

    def whole(self) -> dict[str, Any]:
        return {
            "index": self.sample.index,
            "message": {"role": "assistant", **_NO_REASONING, **self._take_message()},
            "logprobs": self._take_logprobs(),
            **self._ending(),
            **self._additions("response_token_ids"),
        }

    def _open(self) -> bytes:
        """The first event names the role. It also gives the bytes around every later text."""
        before, _, self._after_text = self._event({"content": ""}).rpartition(b'""')
        self._before_text = before
        return self._event({"role": "assistant", "content": ""})

    def _event(
        self, delta: dict[str, Any], logprobs: object = None, ending: dict[str, Any] | None = None
    ) -> bytes:
        choice = {"index": self.sample.index, "delta": _NO_REASONING | delta, "logprobs": logprobs}
        return self._envelope.event(choice | (ending or {"finish_reason": None}))

    def _text_events(self, text: str) -> bytes:
        return b"".join((self._before_text, encode(text), self._after_text))

    def _take_delta(self) -> dict[str, Any]:
        return {"content": self._take_text()}

    def _take_message(self) -> dict[str, Any]:
        return self._take_delta()

    def _take_text(self) -> str:
        text = "".join(self._texts)
        self._texts.clear()
        return text

    def _take_logprobs(self) -> dict[str, Any] | None:
        self._has_new_logprobs = False
        if self._logprobs is None:
            return None
        return {"content": self._logprobs.take(), "refusal": None}

    def _entries(self, logprobs: Logprobs) -> list[_Entry]:
        labels = token_labels(self.sample.model.tokenizer)
        text, byte_values = labels.text, labels.byte_values
        # The flat form takes the place of these, which are what makes a reply large.
        meta = self._envelope.form.meta
        tops = [] if meta and meta.flat_output_top else logprobs.top[: len(logprobs.ids)]
        rows = zip_longest(logprobs.values, logprobs.ids, tops)
        return [
            _Entry(
                text[token_id],
                max(LOWEST_LOGPROB, value),
                byte_values[token_id],
                [
                    _Candidate(text[i], max(LOWEST_LOGPROB, v), byte_values[i])
                    for v, i in zip(*(top or ((), ())), strict=False)
                ],
            )
            for value, token_id, top in rows
            if value is not None and token_id is not None
        ]
