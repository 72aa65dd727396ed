"""What dispatch pushes a job's output into."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tokenway_pipeline.building import Call
from tokenway_pipeline.engine import EngineCall
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.preparation.prepared import Job
from tokenway_pipeline.processing.reply import Reply


class Sink(ABC):
    __slots__ = (
        "_may_hold_back",
        "_source",
        "_write",
        "has_shown",
        "held_back",
        "is_opaque",
        "reply",
        "seconds",
    )

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.seconds = 0.0  # spent here
        self.has_shown = False  # whether the client has seen any of this job's output
        self.held_back = False  # whether a slow client is why the worker is silent
        self.is_opaque = False  # whether the worker is silent until it is done
        self._write = reply.client.stream
        self._may_hold_back = True
        self._source: EngineCall | None = None

    def begin(self, call: Call, source: EngineCall) -> None:
        """A new attempt. `source` is the leg that generates."""
        self._source, self.held_back = source, False

    def end(self) -> None:
        """The attempt is over, well or badly."""
        self._source = None

    @abstractmethod
    def waits_for(self, role: Role) -> bool:
        """Whether this leg's last message holds something that the reply needs."""

    @abstractmethod
    def has_everything(self) -> bool:
        """Whether the reply can be finished, whatever happens to the workers now."""

    @abstractmethod
    def remainder(self) -> Job | None:
        """What another worker must do to go on from here, if that gives the same result."""

    @abstractmethod
    def finish(self, *, aborted: bool) -> None: ...

    def new_ids(self) -> Sequence[int]:
        """What this attempt has generated, where the router sees ids."""
        return ()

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
