"""What chat and completions share: their fields, and the envelope around their choices."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import asdict

from tokenway_worker.api.http.bodies import (
    Count,
    SamplingParams,
    SharedFields,
    SharedSampling,
    read_body,
)
from tokenway_worker.api.http.meta_info import hidden_states, row_fields
from tokenway_worker.api.http.replying import error_object
from tokenway_worker.api.http.samples import Sample, Step
from tokenway_worker.core.outputs import Finish
from tokenway_worker.errors import RefusalError, RequestError


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: dict[str, Any] = {}
    structures: list[Any] = []
    triggers: list[str] = []


class OpenAiBody(SharedSampling, kw_only=True):
    model: str = "default"
    seed: int | None = None
    min_tokens: Count | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None

    def generate_fields(self, raw: bytes, max_tokens: int | None) -> dict[str, Any]:
        """The fields of `/generate` that both routes fill in the same way."""
        sampling = {name: getattr(self, name) for name in SharedSampling.__struct_fields__}
        params = SamplingParams(
            **sampling | self._format_constraint(),
            max_new_tokens=max_tokens,
            min_new_tokens=self.min_tokens,
            sampling_seed=self.seed,
        )
        return asdict(read_body(raw, SharedFields)) | {"sampling_params": params}

    def _format_constraint(self) -> dict[str, Any]:
        match self.response_format:
            case ResponseFormat(type="json_object"):
                return {"json_schema": '{"type": "object"}'}
            case ResponseFormat(type="json_schema", json_schema={"schema": schema}):
                return {"json_schema": json.dumps(schema)}
            case ResponseFormat(type="json_schema"):
                raise RefusalError("response_format", "json_schema.schema is missing")
            case ResponseFormat(type="structural_tag", structures=structures, triggers=triggers):
                tag = {"type": "structural_tag", "structures": structures, "triggers": triggers}
                return {"structural_tag": json.dumps(tag)}
        return {}


class OpenAiShape(ABC):
    headers_come_first = False
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: OpenAiBody) -> None:
        self.model = body.model
        self._options = body.stream_options or StreamOptions()
        self._created = int(time.time())

    @abstractmethod
    def choice(self, step: Step) -> dict[str, Any]:
        """Of a whole reply."""

    @abstractmethod
    def chunk_choices(self, step: Step) -> Iterable[dict[str, Any]]:
        """Each becomes an event."""

    @abstractmethod
    def hidden_states_choice(self, states: list[Any]) -> dict[str, Any]:
        """Of the event that carries them, near the end of a stream."""

    def sglext(self, samples: list[Sample]) -> dict[str, Any]:
        """Only the first choice's rows have a place here."""
        return {name: value for name, value in row_fields(samples[0]).items() if value}

    def whole(self, steps: list[Step]) -> Any:
        samples = [step.sample for step in steps]
        choices = [{"index": step.sample.index, **self.choice(step)} for step in steps]
        for sample, choice in zip(samples, choices, strict=True):
            if (states := _last_hidden_state(sample)) is not None:
                choice["hidden_states"] = states
        reply = self._envelope(self.whole_object, samples[0], choices, usage=_usage(samples))
        reply["metadata"] = {"weight_version": samples[0].generation.weight_version}
        return reply | {"sglext": sglext} if (sglext := self.sglext(samples)) else reply

    def events(self, step: Step) -> Iterable[Any]:
        sample = step.sample
        usage = _usage([sample]) if self._options.continuous_usage_stats else None
        for choice in self.chunk_choices(step):
            choices = [{"index": sample.index, **choice}]
            yield self._envelope(self.chunk_object, sample, choices, usage=usage)

    def closing_events(self, samples: list[Sample]) -> Iterable[Any]:
        kind, last = self.chunk_object, samples[-1]
        for sample in samples:
            if (states := _last_hidden_state(sample)) is not None:
                choice = {"index": sample.index, **self.hidden_states_choice(states)}
                yield self._envelope(kind, last, [choice | ending(None)], usage=None)
        if sglext := self.sglext(samples):
            yield self._envelope(kind, last, [], usage=None, sglext=sglext)
        if self._options.include_usage:
            yield self._envelope(kind, last, [], usage=_usage(samples))

    def failure_event(self, sample: Sample, error: RequestError) -> Any:
        return {"error": error_object(error)}

    def _envelope(
        self, kind: str, sample: Sample, choices: list[Any], **rest: Any
    ) -> dict[str, Any]:
        head = {"id": sample.job.id, "object": kind, "created": self._created, "model": self.model}
        return head | {"choices": choices} | rest


def ending(finish: Finish | None) -> dict[str, Any]:
    return {
        "finish_reason": finish.reason if finish else None,
        "matched_stop": (finish.matched_text or finish.matched_id) if finish else None,
    }


def _last_hidden_state(sample: Sample) -> list[Any] | None:
    states = hidden_states(sample)
    if states is None or sample.spec.own(sample.spec.body.return_hidden_states) == "last":
        return states
    return states[-1] if len(states) > 1 else []


def _usage(samples: list[Sample]) -> dict[str, int]:
    # The samples of one prompt count it once, and one that never left the queue does not.
    prompts = {s.spec.prompt_index: len(s.job.prompt) for s in samples if s.generation.prefilled}
    prompt, completion = sum(prompts.values()), sum(sample.tokens_sent for sample in samples)
    return {
        "prompt_tokens": prompt,
        "total_tokens": prompt + completion,
        "completion_tokens": completion,
    }
