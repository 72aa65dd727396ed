"""Writes the engine's output straight into the door's messages."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tokenway.api.grpc_door.parts import add_rows, add_up_usage, set_matched_stop
from tokenway.v1 import inference_pb2 as pb
from tokenway_pipeline.engine import Finish, Logprobs, Rows
from tokenway_pipeline.model.formats import CallArguments, CallStart, Content, Piece, Reasoning
from tokenway_pipeline.preparation.prepared import ChatForm, GenerateForm, Sample
from tokenway_pipeline.processing.choice import Choice, Shape, encode
from tokenway_pipeline.processing.parsed_chat import call_id, last_pieces, open_parser


class MessageChoice(Choice):
    def __init__(self, sample: Sample, form: GenerateForm | ChatForm) -> None:
        super().__init__(sample)
        if isinstance(form, ChatForm):
            self._parsing, self._has_ids, has_tokens = form.parsing, form.common.token_ids, True
            has_prompt_ids = form.common.prompt_token_ids
        else:
            self._parsing, self._has_ids, has_tokens = None, True, form.meta.text_in_logprobs
            has_prompt_ids = form.prompt_token_ids
        self._parser = open_parser(self._parsing) if self._parsing else None
        self._pieces = sample.model.tokenizer.pieces if has_tokens else None
        self._texts: list[str] = []
        self._news = pb.Choice(prompt_token_ids=sample.prompt_ids if has_prompt_ids else None)

    def add(self, text: str, ids: list[int], logprobs: Logprobs | None) -> None:
        self._texts.append(text)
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

    def events(self) -> bytes:
        news = self.take()
        return b"" if news is None else pb.Chunk(choice=news).SerializeToString()

    def take(self) -> pb.Choice | None:
        """What was added since the last call, if anything was."""
        news, text = self._news, "".join(self._texts)
        self._texts.clear()
        if self._parser is None:
            news.text = text
        else:
            pieces = self._parser.feed(text)
            if self.finish is not None:
                pieces += last_pieces(self._parser, self.finish)
            self._add_pieces(pieces)
        if self.prompt_logprobs is not None:
            self._add_logprobs(news.input_logprobs, self.prompt_logprobs)
            self.prompt_logprobs = None
        if self.finish is not None:
            self._add_ending(self.finish)
        elif not news.ByteSize():
            return None
        news.index, self._news = self.sample.index, pb.Choice()
        return news

    def usage(self) -> pb.Usage:
        return pb.Usage(
            prompt_tokens=len(self.sample.prompt_ids),
            completion_tokens=self.completion_tokens,
            cached_tokens=self.cached_tokens,
        )

    def _wants_last_state(self) -> bool:
        return self.sample.extras is not None and self.sample.extras.hidden_states == "last"

    def _add_logprobs(self, message: pb.Logprobs, logprobs: Logprobs) -> None:
        message.values.extend([math.nan if value is None else value for value in logprobs.values])
        message.token_ids.extend(logprobs.ids)
        if self._pieces is not None:
            message.tokens.extend(map(self._pieces.__getitem__, logprobs.ids))
        add_rows(message.top, logprobs.top, self._pieces)
        add_rows(message.selected, logprobs.selected, self._pieces)

    def _add_pieces(self, pieces: Sequence[Piece]) -> None:
        assert self._parsing is not None
        news, calls = self._news, dict[int, pb.ToolCall]()
        for piece in pieces:
            match piece:
                case Content():
                    news.text += piece.text
                case Reasoning():
                    news.reasoning_content += piece.text
                case CallStart(index=index, name=name):
                    calls[index] = news.tool_calls.add(index=index, name=name)
                    calls[index].id = call_id(piece, self._parsing)
                case CallArguments(index=index):
                    if index not in calls:
                        calls[index] = news.tool_calls.add(index=index)
                    calls[index].arguments += piece.text

    def _add_ending(self, finish: Finish) -> None:
        news = self._news
        if finish.reason == "stop" and self._parser and self._parser.calls_complete:
            news.finish_reason = "tool_calls"
        else:
            news.finish_reason = finish.reason
            set_matched_stop(news, finish.matched)
        news.usage.CopyFrom(self.usage())
        news.weight_version = self.weight_version or ""
        news.resumed = self.resumed


class MessageShape(Shape[MessageChoice]):
    """Protobuf reads two messages in a row as one, so the closing joins the last choice's chunk."""

    def __init__(self, form: GenerateForm | ChatForm) -> None:
        super().__init__()
        self._form = form

    def make_choice(self, sample: Sample) -> MessageChoice:
        return MessageChoice(sample, self._form)

    def whole(self) -> pb.Reply:
        choices = filter(None, (choice.take() for choice in self.in_order()))
        return pb.Reply(choices=choices, usage=self._usage())

    def body(self) -> bytes:
        return self.whole().SerializeToString()

    def closing_events(self) -> bytes:
        return pb.Chunk(usage=self._usage()).SerializeToString()

    def _usage(self) -> pb.Usage:
        return add_up_usage((c.sample.prompt_index, c.usage()) for c in self.in_order())
