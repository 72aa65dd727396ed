"""What OpenAI's chat and completions replies share: the envelope, the usage, SGLang's additions."""

import time
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from tokenway_pipeline.base.json import encode, encode_lazily, sse_lazily
from tokenway_pipeline.base.lazy_bytes import ReplyBytes
from tokenway_pipeline.dialects.columns import DONE, one_for_each
from tokenway_pipeline.dialects.openai.schemas import OpenAIRequest, StreamOptions
from tokenway_pipeline.dialects.sglang.meta_info import (
    MetaColumns,
    MetaForm,
    MetaInfoWriter,
    read_meta_form,
)
from tokenway_pipeline.model import Model
from tokenway_pipeline.ports.engine import Finish, Logprobs
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.writers import ReplyWriter

_NO_STREAM_OPTIONS = StreamOptions()
# JSON holds no line break, so this is found only at the end of an event.
_NO_USAGE = b'],"usage":null}\n\n'


class Envelope:
    """The fields around the choices. They are the same in every event, so they are encoded once."""

    def __init__(
        self, request: OpenAIRequest, reply_id: str, kind: str, model: Model, arrived: float
    ) -> None:
        options = request.stream_options or _NO_STREAM_OPTIONS
        self.include_usage = options.include_usage
        self.ends_with_usage = options.include_usage or not request.stream
        self.usage_in_each_event = options.continuous_usage_stats
        self.token_ids = request.return_token_ids
        self.prompt_token_ids = request.return_prompt_token_ids or request.return_token_ids
        self.meta: MetaForm | None = None  # None leaves `meta_info` out
        if request.return_meta_info:
            self.meta = read_meta_form(request, stream=False, base64=True, text=True)
        self.arrived = arrived
        self.fields: dict[str, Any] = {
            "id": reply_id,
            "object": kind,
            "created": int(time.time()),
            "model": request.model or model.name,
        }
        if request.stream:
            self.before_choice = b'data: %b,"choices":[' % encode(self.fields)[:-1]
            has_usage = self.include_usage or self.usage_in_each_event
            self.after_choice = _NO_USAGE if has_usage else b"]}\n\n"

    def event(self, choice: dict[str, Any]) -> bytes:
        return b"".join((self.before_choice, encode(choice), self.after_choice))


class OpenAIChoice(MetaInfoWriter):
    def __init__(self, sample: Sample, envelope: Envelope) -> None:
        super().__init__(sample)
        self._envelope = envelope
        self._meta = MetaColumns(sample, envelope.meta, envelope.arrived) if envelope.meta else None
        self._records = envelope.token_ids or envelope.meta is not None
        self._shows_usage = envelope.usage_in_each_event
        self._ids: list[int] = []
        self._prompt_ids_due = envelope.prompt_token_ids
        self.counted_reasoning: int | None = None

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...

    def close(self, finish: Finish) -> None:
        super().close(finish)
        # Counting those of all the choices at the end would hold up the loop.
        if self._envelope.ends_with_usage:
            self.counted_reasoning = self.reasoning_tokens()

    def _with_usage(self, events: bytes) -> bytes:
        """As in the engines, the counts are this choice's own."""
        usage = encode(_counts(self.prompt_tokens, self.completion_tokens))
        return events.replace(_NO_USAGE, b'],"usage":%b}\n\n' % usage)

    def _record(self, ids: list[int], logprobs: Logprobs | None) -> None:
        self._ids += ids
        if self._meta is not None and logprobs is not None:
            self._meta.add(logprobs)

    def _ending(self) -> dict[str, Any]:
        if self.finish is None:
            return {"finish_reason": None}
        return {"finish_reason": self.finish.reason, "matched_stop": self.finish.matched}

    def _additions(self, *ids_keys: str) -> dict[str, Any]:
        """SGLang's own fields of a choice, with the ids that were added since the last call."""
        fields = self._hidden_states() | self._take_prompt_ids()
        if self._envelope.token_ids:
            fields |= dict.fromkeys(ids_keys, self._ids)
            self._ids = []
        if self._meta is not None:
            fields["meta_info"] = self._meta.take(self, keep=False)
        return fields

    def _take_prompt_ids(self) -> dict[str, Any]:
        is_due, self._prompt_ids_due = self._prompt_ids_due, False
        return {"prompt_token_ids": list(self.sample.prompt_ids)} if is_due else {}

    def _hidden_states(self) -> dict[str, Any]:
        """On these routes, the last token's alone."""
        return {} if self.last_state is None else {"hidden_states": self.last_state}


class OpenAIReply(ReplyWriter[OpenAIChoice]):
    def __init__(
        self, envelope: Envelope, choice: Callable[[Sample, Envelope], OpenAIChoice]
    ) -> None:
        super().__init__()
        self._envelope = envelope
        self._choice = choice

    def sample_writer(self, sample: Sample) -> OpenAIChoice:
        return self._choice(sample, self._envelope)

    def body(self) -> ReplyBytes:
        in_order = self.in_order()
        reply = {
            **self._envelope.fields,
            "choices": one_for_each(in_order, lambda choice: choice.whole()),
            "usage": _usage(in_order),
            "metadata": self._metadata(),
            **self._sglext(),
        }
        return encode_lazily(reply)

    def _metadata(self) -> dict[str, Any]:
        first = self.samples[0]
        metadata: dict[str, Any] = {"weight_version": first.weight_version}
        # OpenAI's metadata holds only strings, and some clients refuse a reply that has a list.
        if len(spans := first.weight_versions()) > 1 and not first.sample.hides_retraction:
            metadata["weight_versions"] = spans
        return metadata

    def closing_events(self) -> ReplyBytes:
        usage = {"usage": _usage(self.in_order())} if self._envelope.include_usage else {}
        events: ReplyBytes = b""
        for fields in filter(None, (self._sglext(), usage)):
            events += sse_lazily({**self._envelope.fields, "choices": [], **fields})
        return events + DONE

    def _sglext(self) -> dict[str, Any]:
        """As in SGLang: the first choice's rows, unless each choice has its own `meta_info`."""
        extras = self.samples[0].tensors
        if not extras or self._envelope.meta is not None:
            return {}
        rows = {name: value for name, value in extras.items() if name != "hidden_states"}
        return {"sglext": rows} if rows else {}


def _usage(choices: list[OpenAIChoice]) -> dict[str, Any]:
    prompt = cached = completion = prompts = 0
    reasoning = None
    for choice in choices:
        completion += choice.completion_tokens
        if (count := choice.counted_reasoning) is not None:
            reasoning = (reasoning or 0) + count
        # A prompt counts once, with its first sample: the others found what that one cached.
        if choice.sample.prompt_index == prompts:
            prompts += 1
            prompt += choice.prompt_tokens
            cached += choice.cached_tokens
    usage = _counts(prompt, completion)
    usage["prompt_tokens_details"] = {"cached_tokens": cached}
    if reasoning is not None:
        usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    return usage


def _counts(prompt: int, completion: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
