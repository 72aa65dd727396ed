"""Writes the engine's output straight into the door's messages."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from tokenway.v1 import inference_pb2 as pb
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.base.lazy_bytes import PIECE_NUMBERS, LazyBytes, ReplyBytes, slices
from tokenway_pipeline.base.records import Record
from tokenway_pipeline.model.formats import CallArguments, CallStart, Content, Piece, Reasoning
from tokenway_pipeline.ports.engine import Finish, Logprobs, Row, Rows
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.writers import ReplyWriter, SampleWriter

_MOST_CHOICES_AT_ONCE = 64


class MessageForm(Record):
    """Which of a choice's optional lists are filled."""

    output_ids: bool
    prompt_ids: bool
    token_bytes: bool


class ChoiceWriter(SampleWriter):
    def __init__(self, sample: Sample, form: MessageForm) -> None:
        super().__init__(sample)
        self._has_ids = form.output_ids
        self._token_bytes = sample.model.tokenizer.pieces if form.token_bytes else None
        self._news = pb.Choice(prompt_token_ids=sample.prompt_ids if form.prompt_ids else None)

    def add(self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None) -> None:
        self._add_pieces(pieces)
        if self._has_ids:
            self._news.output_ids.extend(ids)
        if logprobs is not None and ids:
            if self.sample.logprobs is not None:
                self._add_logprobs(self._news.output_logprobs, logprobs)
            add_rows(self._news.sampling_masks, logprobs.masks)

    def add_tensors(self, tensors: Mapping[str, Rows], store_ref: Mapping[str, Any] | None) -> None:
        if store_ref is not None:
            self._news.extra_json = encode({"output_store_ref": store_ref}).decode()
        for name, rows in tensors.items():
            tensor, (count, *row_shape), data = getattr(self._news, name), rows.shape, rows.data
            tensor.dtype = "float32" if name == "hidden_states" else "int32"
            if name == "hidden_states" and self._wants_last_state():
                count, data = min(1, count), data[-4 * math.prod(row_shape) :]
            tensor.shape.extend([count, *row_shape])
            tensor.data = data

    def events(self) -> ReplyBytes:
        if self.prompt_logprobs is not None and self.has_long_prompt_logprobs():
            logprobs, self.prompt_logprobs = self.prompt_logprobs, None
            first = self.take() or pb.Choice(index=self.sample.index)
            return _later(lambda: self._opening_chunk(first, logprobs))
        news = self.take()
        return b"" if news is None else pb.Chunk(choice=news).SerializeToString()

    def has_long_prompt_logprobs(self) -> bool:
        if self.prompt_logprobs is None or self.sample.logprobs is None:
            return False
        return len(self.prompt_logprobs.ids) * (1 + self.sample.logprobs.top) > PIECE_NUMBERS

    def _opening_chunk(self, choice: pb.Choice, logprobs: Logprobs) -> bytes:
        self._add_prompt_logprobs(choice, logprobs)
        return pb.Chunk(choice=choice).SerializeToString()

    def _add_prompt_logprobs(self, choice: pb.Choice, logprobs: Logprobs) -> None:
        top = self.sample.logprobs.top if self.sample.logprobs else 0
        for run in slices(max(len(logprobs.values), len(logprobs.ids), len(logprobs.top)), 1 + top):
            part = Logprobs(logprobs.values[run], logprobs.ids[run], logprobs.top[run])
            self._add_logprobs(choice.input_logprobs, part)

    def take(self) -> pb.Choice | None:
        """What was added since the last call, if anything was."""
        news = self._news
        if self.prompt_logprobs is not None:
            self._add_prompt_logprobs(news, self.prompt_logprobs)
            self.prompt_logprobs = None
        if self.finish is not None:
            self._add_ending(self.finish)
        elif not news.ByteSize():
            return None
        news.index, self._news = self.sample.index, pb.Choice()
        return news

    def usage(self) -> pb.Usage:
        return pb.Usage(
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens,
            cached_tokens=self.cached_tokens,
        )

    def _wants_last_state(self) -> bool:
        return self.sample.extras is not None and self.sample.extras.hidden_states == "last"

    def _add_logprobs(self, message: pb.Logprobs, logprobs: Logprobs) -> None:
        message.values.extend([math.nan if value is None else value for value in logprobs.values])
        message.token_ids.extend(logprobs.ids)
        if self._token_bytes is not None:
            message.tokens.extend(map(self._token_bytes.__getitem__, logprobs.ids))
        add_rows(message.top, logprobs.top, self._token_bytes)
        add_rows(message.selected, logprobs.selected, self._token_bytes)

    def _add_pieces(self, pieces: Sequence[Piece]) -> None:
        news, calls = self._news, dict[int, pb.ToolCall]()
        for piece in pieces:
            match piece:
                case Content():
                    news.text += piece.text
                case Reasoning():
                    news.reasoning_content += piece.text
                case CallStart(index=index, name=name):
                    calls[index] = news.tool_calls.add(index=index, name=name, id=piece.id)
                case CallArguments(index=index):
                    if index not in calls:
                        calls[index] = news.tool_calls.add(index=index)
                    calls[index].arguments += piece.text

    def _add_ending(self, finish: Finish) -> None:
        news = self._news
        if self.ends_with_calls:
            news.finish_reason = "tool_calls"
        else:
            news.finish_reason = finish.reason
            set_matched_stop(news, finish.matched)
        news.usage.CopyFrom(self.usage())
        news.weight_version = self.weight_version or ""
        for span in self.weight_versions():
            news.weight_versions.add(version=span.version, start=span.start, end=span.end)
        news.resumed = self.resumed


class MessageReply(ReplyWriter[ChoiceWriter]):
    """Protobuf reads two messages in a row as one, so the closing joins the last choice's chunk."""

    def __init__(self, form: MessageForm) -> None:
        super().__init__()
        self._form = form

    def sample_writer(self, sample: Sample) -> ChoiceWriter:
        return ChoiceWriter(sample, self._form)

    def body(self) -> ReplyBytes:
        choices = self.samples.values()
        if len(choices) > _MOST_CHOICES_AT_ONCE or any(
            c.has_long_prompt_logprobs() for c in choices
        ):
            return _later(self._body)
        return self._body()

    def _body(self) -> bytes:
        choices = filter(None, (choice.take() for choice in self.in_order()))
        return pb.Reply(choices=choices, usage=self._usage()).SerializeToString()

    def closing_events(self) -> bytes:
        return pb.Chunk(usage=self._usage()).SerializeToString()

    def _usage(self) -> pb.Usage:
        return add_up_usage((c.sample.prompt_index, c.usage()) for c in self.in_order())


def _later(write: Callable[[], bytes]) -> LazyBytes:
    """The door makes a lazy message on a thread."""

    def pieces() -> Iterator[bytes]:
        yield write()

    return LazyBytes(pieces())


def add_rows(
    candidates: pb.Candidates, rows: Sequence[Row], pieces: Mapping[int, bytes] | None = None
) -> None:
    if rows:
        ids = list(chain.from_iterable(ids for _, ids in rows))
        candidates.counts.extend([len(ids) for _, ids in rows])
        candidates.values.extend(chain.from_iterable(values for values, _ in rows))
        candidates.token_ids.extend(ids)
        if pieces is not None:
            candidates.tokens.extend(map(pieces.__getitem__, ids))


def set_matched_stop(choice: pb.Choice, matched: object) -> None:
    if isinstance(matched, str):
        choice.matched_text = matched
    elif isinstance(matched, int):
        choice.matched_token_id = matched


def add_up_usage(samples: Iterable[tuple[int, pb.Usage]]) -> pb.Usage:
    """Each sample comes with its prompt's number. A prompt counts once, with its first sample."""
    total, prompts = pb.Usage(), set()
    for prompt, usage in samples:
        total.completion_tokens += usage.completion_tokens
        if prompt not in prompts:
            prompts.add(prompt)
            total.prompt_tokens += usage.prompt_tokens
            total.cached_tokens += usage.cached_tokens
    return total
