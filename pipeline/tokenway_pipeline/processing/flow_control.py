"""Pauses a worker's stream while its client is not keeping up."""

from tokenway_pipeline.engine import EngineCall
from tokenway_pipeline.processing.reply import Reply


class FlowControl:
    """A base of `Sink`, which sets these fields."""

    __slots__ = ("_may_hold_back", "_source", "held_back", "reply")
    reply: Reply
    held_back: bool  # whether a slow client is why the worker is silent
    _may_hold_back: bool
    _source: EngineCall | None

    def read_from(self, source: EngineCall) -> None:
        self._source = source

    def stop_holding_back(self) -> None:
        """The worker's last message must get through, whether or not the client reads."""
        self._may_hold_back = False
        self._release()

    def _hold_back(self) -> None:
        """The client is not keeping up."""
        if not self.held_back and self._may_hold_back and self._source:
            self.held_back = True
            self._source.pause()
            self.reply.client.when_drained(self._release)

    def _release(self) -> None:
        self.held_back = False
        if self._source is not None:
            self._source.resume()
