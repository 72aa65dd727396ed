"""What dispatch pushes a job's output into.

It counts the tokens, and pauses the worker while the client is not keeping up.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from time import perf_counter

from tokenway_pipeline.building import Call
from tokenway_pipeline.fleet import Role
from tokenway_pipeline.ports.engine import EngineCall
from tokenway_pipeline.preparation.prepared import Job
from tokenway_pipeline.processing.reply import Reply


class Sink(ABC):
    __slots__ = (
        "_counted",
        "_first_output",
        "_may_hold_back",
        "_source",
        "_write",
        "has_shown",
        "held_back",
        "held_since",
        "is_abortable_by_id",
        "is_opaque",
        "obstacle",
        "reply",
        "seconds",
    )

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.seconds = 0.0  # spent here, in this attempt
        self.has_shown = False  # whether the client has seen any of this job's output
        self.held_back = False  # whether a slow client is why the worker is silent
        self.held_since = 0.0
        self.is_abortable_by_id = True  # else only a closed connection stops the worker
        self.is_opaque = False  # whether the worker is silent until it is done
        self.obstacle = ""  # why `remainder` gave none, for the client
        self._write = reply.client.stream
        self._may_hold_back = True
        self._source: EngineCall | None = None
        self._counted = 0  # of the generated tokens, those that the usage has
        self._first_output: tuple[float, int] | None = None  # its time, and its tokens

    def begin(self, call: Call, source: EngineCall) -> None:
        """A new attempt. `source` is the last of the legs that have started."""
        self._source, self.held_back, self._may_hold_back = source, False, True
        self.seconds = 0.0
        usage = self.reply.usage
        usage.generating[self] = None
        usage.attempts += (call.placement.workers,)

    def end(self, call: Call, last_heard: float) -> None:
        """The attempt is over, well or badly. Its tokens were generated all the same."""
        if self._source is None:
            return
        self._source, observer, usage = None, self.reply.observer, self.reply.usage
        del usage.generating[self]
        prompt, cached, generated, samples = self._usage()
        observer.tokens(usage.model, prompt, cached, max(0, generated - self._counted))
        usage.completion_tokens += generated - self._counted
        self._counted = generated
        if prompt and (index := call.placement.job.prompt_index) not in usage.counted_prompts:
            usage.counted_prompts[index] = None
            usage.prompt_tokens += prompt
            usage.cached_tokens += cached
        worker = call.legs[0].worker
        worker.prompt_tokens += prompt
        worker.cached_tokens += cached
        if self._first_output is not None:
            (began, at_once), self._first_output = self._first_output, None
            if (steps := generated / samples - at_once) >= 1:
                observer.between_tokens((last_heard - began) / steps)

    def count_new_tokens(self) -> None:
        if (new := self._generated() - self._counted) > 0:
            self._counted += new
            self.reply.usage.completion_tokens += new
            self.reply.observer.tokens(self.reply.usage.model, 0, 0, new)

    @abstractmethod
    def _generated(self) -> int:
        """The tokens so far."""

    @abstractmethod
    def _usage(self) -> tuple[int, int, int, int]:
        """The prompt tokens that the attempt ran, those cached, all generated, and the samples."""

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

    def has_ended(self) -> bool:
        """Whether the output is known to have come to its own end, whatever an abort did."""
        return False

    def remainder_for_new_weights(self) -> Job | None:
        """As `remainder`, where the weights that made the output so far will be gone."""
        return None

    def new_ids(self) -> Sequence[int]:
        """What this attempt has generated, where the router sees ids."""
        return ()

    def read_from(self, source: EngineCall) -> None:
        self._source = source

    def stop_holding_back(self) -> None:
        """The worker's last message must get through, whether or not the client reads."""
        self._may_hold_back = False
        self._release()

    def _hold_back(self) -> None:
        """The client is not keeping up."""
        if not self.held_back and self._may_hold_back and self._source:
            self.held_back, self.held_since = True, perf_counter()
            self._source.pause()
            self.reply.client.when_drained(self._release)

    def _release(self) -> None:
        self.held_back = False
        if self._source is not None:
            self._source.resume()
