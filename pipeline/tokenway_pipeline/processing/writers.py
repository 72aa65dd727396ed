"""What a dialect implements to write its replies."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar, cast

from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.lazy_bytes import ReplyBytes
from tokenway_pipeline.model.formats import Content, Piece
from tokenway_pipeline.ports.engine import Finish, Logprobs, Rows, VersionSpan
from tokenway_pipeline.preparation.prepared import Sample
from tokenway_pipeline.processing.parsing import SampleParser


class SampleWriter(ABC):
    """Gathers one sample's output. A stream takes what is there after each chunk, and a whole
    reply takes it once, so the two cannot differ. The sink keeps the attributes current."""

    is_cumulative = False  # whether each event repeats the output so far

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.prompt_tokens = len(sample.prompt_ids)  # With images, the worker's count replaces it.
        self.sampling = sample.sampling  # later with the worker's defaults
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.arrived_ids = array("I")  # from every attempt; those past that count were dropped
        self.weight_version: str | None = None  # of the latest tokens
        self._labels: list[tuple[int, str | None]] = []  # where each version's tokens start
        self.prompt_logprobs: Logprobs | None = None
        self.resumed = 0
        self.parser: SampleParser | None = None
        self.finish: Finish | None = None

    @abstractmethod
    def add(self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None) -> None:
        """The pieces can lag behind the ids. In a whole reply they all come with the last call."""

    def add_as_events(
        self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None
    ) -> ReplyBytes:
        """Called for each token of a stream, so a writer may have a shorter way."""
        self.add(pieces, ids, logprobs)
        return self.events()

    def add_tensors(  # noqa: B027
        self, tensors: Mapping[str, Rows], store_ref: Mapping[str, Any] | None
    ) -> None:
        """For an API in which a trainer can ask for them."""

    def close(self, finish: Finish) -> None:
        self.finish = finish

    def label(self, start: int, version: str | None) -> None:
        """These weights made the output from `start` on, whatever was said of it before."""
        labels = self._labels
        while labels and labels[-1][0] >= start:
            labels.pop()
        if not labels or labels[-1][1] != version:
            labels.append((start, version))
        self.weight_version = version

    def drop_unused_labels(self) -> None:
        """At the end, since the latest weights may have made none of the tokens that were kept."""
        labels = self._labels
        while len(labels) > 1 and labels[-1][0] >= self.completion_tokens:
            labels.pop()
            self.weight_version = labels[-1][1]

    def weight_versions(self) -> list[VersionSpan]:
        """Of a finished sample. As in SGLang, one without tokens has one empty span."""
        spans, end = [], self.completion_tokens
        for start, version in reversed(self._labels):
            if version is not None:
                spans.append(VersionSpan(version, start, end))
            end = start
        return spans[::-1]

    @abstractmethod
    def events(self) -> ReplyBytes:
        """The stream's bytes for what was added since the last call. Can be empty.

        Once it gives any, the sample cannot start afresh. So opening events wait for this call.
        """

    @property
    def ends_with_calls(self) -> bool:
        """Whether the model ended its turn to wait for the results of tool calls."""
        has_stopped = self.finish is not None and self.finish.reason == "stop"
        return has_stopped and self.parser is not None and self.parser.calls_complete

    def reasoning_tokens(self) -> int | None:
        """Of a finished sample. None where its output is not searched for reasoning."""
        if self.parser is None:
            return None
        return self.parser.reasoning_tokens(self.arrived_ids[: self.completion_tokens])


class OutputListener(Protocol):
    """The part of a `SampleWriter` that is given the output."""

    def add(self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None) -> None: ...

    def add_as_events(
        self, pieces: Sequence[Piece], ids: list[int], logprobs: Logprobs | None
    ) -> ReplyBytes: ...

    def add_tensors(
        self, tensors: Mapping[str, Rows], store_ref: Mapping[str, Any] | None
    ) -> None: ...


def plain_text(pieces: Sequence[Piece]) -> str:
    """Output that is not parsed comes as one piece of content, or none."""
    return cast(Content, pieces[0]).text if pieces else ""


WriterT = TypeVar("WriterT", bound=SampleWriter)


class ReplyWriter(ABC, Generic[WriterT]):
    """Puts the samples of one request together."""

    saves = False  # whether it implements `save`

    def __init__(self) -> None:
        self.samples: dict[int, WriterT] = {}  # by index

    def in_order(self) -> list[WriterT]:
        return list(map(self.samples.__getitem__, range(len(self.samples))))

    @abstractmethod
    def sample_writer(self, sample: Sample) -> WriterT: ...

    def output_for(self, writer: SampleWriter) -> OutputListener:
        """A session puts itself in between, to hear more than its agent is shown."""
        return writer

    @abstractmethod
    def body(self) -> ReplyBytes:
        """The whole reply."""

    def closing_events(self) -> ReplyBytes:
        """What follows the last sample's events."""
        return b""

    def failure_events(self, error: TokenwayError) -> bytes:
        """How a stream that has begun ends in an error, if not with the dialect's own event."""
        return b""

    async def save(self) -> None:
        """Stores the reply, once its samples have finished and before the client has its end."""
        raise NotImplementedError
