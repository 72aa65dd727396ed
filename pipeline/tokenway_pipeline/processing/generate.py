"""The reply of `/generate`, as `protocols.generate.GenerateResponse` describes it."""

from typing import Any

from tokenway_pipeline.engine import Logprobs
from tokenway_pipeline.preparation.prepared import GenerateForm, Sample
from tokenway_pipeline.processing.choice import Choice, Shape, sse
from tokenway_pipeline.processing.json_column import JsonColumn
from tokenway_pipeline.processing.meta_info import MetaInfo


class GenerateChoice(Choice):
    def __init__(self, sample: Sample, form: GenerateForm, arrived: float) -> None:
        super().__init__(sample)
        self._form = form
        self._text = JsonColumn(b'""')
        self._ids = JsonColumn()
        self._meta = MetaInfo(sample, form.meta, arrived)
        self._prompt_ids = JsonColumn()
        if form.prompt_token_ids:
            self._prompt_ids.extend(list(sample.prompt_ids))
        self._has_news = False

    def add(self, text: str, ids: list[int], logprobs: Logprobs | None) -> None:
        self._has_news = self._has_news or bool(ids)
        self._text.extend(text)
        self._ids.extend(ids)
        if logprobs is not None:
            self._meta.add(logprobs)

    def events(self) -> bytes:
        if not self._has_news and self.finish is None:
            return b""
        self._has_news = False
        response = self.take(keep=not self._form.incremental)
        if self._form.as_array:
            response["index"] = self.sample.index
        return sse(response)

    def take(self, *, keep: bool) -> dict[str, Any]:
        response: dict[str, Any] = {
            "text": self._text.take(keep=keep),
            "output_ids": self._ids.take(keep=keep),
            "meta_info": self._meta.take(self, keep=keep),
        }
        if self._form.prompt_token_ids:
            response["prompt_token_ids"] = self._prompt_ids.take(keep=keep)
        return response


class GenerateShape(Shape[GenerateChoice]):
    def __init__(self, form: GenerateForm, arrived: float) -> None:
        super().__init__()
        self._form = form
        self._arrived = arrived

    def make_choice(self, sample: Sample) -> GenerateChoice:
        return GenerateChoice(sample, self._form, self._arrived)

    def whole(self) -> Any:
        responses = [choice.take(keep=False) for choice in self.in_order()]
        return responses if self._form.as_array else responses[0]
