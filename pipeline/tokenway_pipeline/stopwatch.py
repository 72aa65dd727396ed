"""Times the stages."""

from time import perf_counter

from tokenway_pipeline.ports import Observer, Stage


class Stopwatch:
    __slots__ = ("_observer", "_since")

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._since = perf_counter()

    def lap(self, stage: Stage) -> None:
        """Report the time since the last lap."""
        now = perf_counter()
        self._observer.stage(stage, now - self._since)
        self._since = now

    def lap_dispatch(self, processing_seconds: float) -> None:
        """The last two stages take turns, token by token, so one lap covers both."""
        self._observer.stage("processing", processing_seconds)
        self._since += processing_seconds
        self.lap("dispatch")
