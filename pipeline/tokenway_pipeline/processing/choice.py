"""What every reply shape does for one sample."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import msgspec

from tokenway_pipeline.engine import Finish, Logprobs, Rows
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.rows import as_meta_info

encode = msgspec.json.Encoder().encode


def sse(value: object) -> bytes:
    return b"data: %b\n\n" % encode(value)


class Choice(ABC):
    """Gathers a sample's output. A stream takes what is there after each chunk, and a whole reply
    takes it once, so the two cannot differ."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.arrived_ids = array("I")  # from every attempt; those past that count were dropped
        self.weight_version: str | None = None
        self.prompt_logprobs: Logprobs | None = None
        self.resumed = 0
        self.extras: dict[str, Any] = {}  # the tensors, as `meta_info` has them
        self.finish: Finish | None = None

    @abstractmethod
    def add(self, text: str, ids: list[int], logprobs: Logprobs | None) -> None: ...

    def add_as_events(self, text: str, ids: list[int], logprobs: Logprobs | None) -> bytes:
        self.add(text, ids, logprobs)
        return self.events()

    def add_tensors(self, tensors: Mapping[str, Rows], store_ref: Mapping[str, Any] | None) -> None:
        self.extras = as_meta_info(self.sample, tensors, store_ref)

    def close(self, finish: Finish) -> None:
        self.finish = finish

    @abstractmethod
    def events(self) -> bytes:
        """The stream's bytes for what was added since the last call. Can be empty."""


ChoiceT = TypeVar("ChoiceT", bound=Choice)


class Shape(ABC, Generic[ChoiceT]):
    """How one route writes its reply."""

    def __init__(self) -> None:
        self.choices: dict[int, ChoiceT] = {}  # by index

    def in_order(self) -> list[ChoiceT]:
        return list(map(self.choices.__getitem__, range(len(self.choices))))

    @abstractmethod
    def make_choice(self, sample: Sample) -> ChoiceT: ...

    @abstractmethod
    def whole(self) -> Any:
        """The reply as one value."""

    def body(self) -> bytes:
        return encode(self.whole())

    def closing_events(self) -> bytes:
        return b"data: [DONE]\n\n"
