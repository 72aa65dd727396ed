"""What OpenAI's chat and completions replies share: the envelope and the usage."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from tokenway_pipeline.preparation.prepared import OpenAIForm, Sample
from tokenway_pipeline.processing.choice import Choice, Shape, encode, sse


class Envelope:
    """The fields around the choices. They are the same in every event, so they are encoded once."""

    def __init__(self, form: OpenAIForm, kind: str, *, stream: bool) -> None:
        self.include_usage = form.include_usage
        self.fields: dict[str, Any] = {
            "id": form.id,
            "object": kind,
            "created": int(time.time()),
            "model": form.model,
        }
        if stream:
            self.before_choice = b'data: %b,"choices":[' % encode(self.fields)[:-1]
            self.after_choice = b'],"usage":null}\n\n' if form.include_usage else b"]}\n\n"

    def event(self, choice: dict[str, Any]) -> bytes:
        return b"".join((self.before_choice, encode(choice), self.after_choice))


class OpenAIChoice(Choice):
    def __init__(self, sample: Sample, envelope: Envelope) -> None:
        super().__init__(sample)
        self._envelope = envelope

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...

    def _ending(self) -> dict[str, Any]:
        if self.finish is None:
            return {"finish_reason": None}
        return {"finish_reason": self.finish.reason, "matched_stop": self.finish.matched}


class OpenAIShape(Shape[OpenAIChoice]):
    def __init__(self, envelope: Envelope, choices: Sequence[OpenAIChoice]) -> None:
        self._envelope = envelope
        self.choices = choices

    def whole(self) -> Any:
        choices = [choice.whole() for choice in self.choices]
        return {**self._envelope.fields, "choices": choices, "usage": self._usage()}

    def closing_events(self) -> bytes:
        if not self._envelope.include_usage:
            return super().closing_events()
        usage = sse({**self._envelope.fields, "choices": [], "usage": self._usage()})
        return usage + super().closing_events()

    def _usage(self) -> dict[str, Any]:
        # A prompt counts once, with its first sample: the others only found what that one cached.
        firsts = {choice.sample.prompt_index: choice for choice in reversed(self.choices)}.values()
        prompt = sum(len(choice.sample.prompt_ids) for choice in firsts)
        completion = sum(choice.completion_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in firsts)},
        }
