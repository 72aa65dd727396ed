"""Times the stages."""

from time import perf_counter

from tokenway_pipeline.errors import WorkerError
from tokenway_pipeline.ports import Observer, Stage
from tokenway_pipeline.selection.placement import Placement
from tokenway_pipeline.trace_context import TraceContext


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

    def lap_selection(self, placement: Placement) -> None:
        if placement.held_seconds:
            self._observer.waited("held", placement.held_seconds)
        self.lap("selection")

    def lap_dispatch(self, processing_seconds: float, error: WorkerError | None = None) -> None:
        """The last two stages take turns, token by token, so one lap covers both."""
        self._observer.stage("processing", processing_seconds)
        self._since += processing_seconds
        self.lap("dispatch")
