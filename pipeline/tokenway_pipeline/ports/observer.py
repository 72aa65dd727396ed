"""What the pipeline tells metrics and traces, and the watch that times its stages."""

from time import perf_counter
from typing import TYPE_CHECKING, Literal, Protocol

from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.base.trace_context import TraceContext

if TYPE_CHECKING:
    from tokenway_pipeline.selection.placement import Placement

Stage = Literal["preparation", "selection", "building", "dispatch", "processing"]
Wait = Literal["queued", "held"]


class Observer(Protocol):
    """Told a few times for each request, and never for each token."""

    def begin_attempt(self) -> "Stopwatch": ...

    def waited(self, reason: Wait, seconds: float) -> None: ...

    def stage(self, stage: Stage, seconds: float) -> None: ...

    def first_token(self, seconds: float) -> None: ...

    def between_tokens(self, seconds: float) -> None:
        """The mean of one attempt."""

    def tokens(self, model: str, prompt: int, cached: int, completion: int) -> None: ...

    def retried(self, *, resumed: bool) -> None: ...

    def mismatch(self, output: str) -> None:
        """A worker's output disagreed with itself, or with what was asked."""


class Stopwatch:
    """A tracer's subclass also makes spans of the laps, and names them in `trace`."""

    __slots__ = ("_observer", "_since", "trace")

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._since = perf_counter()
        self.trace: TraceContext = ()

    def lap(self, stage: Stage) -> None:
        """Report the time since the last lap."""
        now = perf_counter()
        self._observer.stage(stage, now - self._since)
        self._since = now

    def lap_selection(self, placement: "Placement") -> None:
        if placement.held_seconds:
            self._observer.waited("held", placement.held_seconds)
        self.lap("selection")

    def lap_dispatch(self, processing_seconds: float, error: WorkerError | None = None) -> None:
        """The last two stages take turns, token by token, so one lap covers both."""
        self._observer.stage("processing", processing_seconds)
        self._since += processing_seconds
        self.lap("dispatch")
