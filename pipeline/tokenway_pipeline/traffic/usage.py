"""What one request has used: the one count behind its log line, its limits and its share."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct, field

from tokenway_pipeline.base.records import Record
from tokenway_pipeline.fleet import Worker


class Demand(Record):
    """What a job asks of a worker, as far as that is known beforehand."""

    prompt_tokens: int  # an estimate, where the worker is sent text
    samples: int
    max_new_tokens: int | None  # of each sample


class Demanding(Protocol):
    @property
    def prompt_index(self) -> int: ...

    def demand(self) -> Demand: ...


class Generating(Protocol):
    def count_new_tokens(self) -> None: ...


class Usage(Struct, eq=False):
    """Sinks add to it when an attempt ends, or when asked, and never for each token.

    A prompt counts once, however many samples and attempts it has.
    """

    model: str = ""  # the pool's name, never the client's word for it
    jobs: Sequence[Demanding] = ()
    prompt_tokens: int = 0  # 0 until a worker has counted them
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token_seconds: float | None = None
    has_failed: bool = False  # whether it ended in an error. A hang-up is none.
    attempts: list[tuple[Worker, ...]] = field(default_factory=list)  # the worker or pair of each
    # Sets, kept as dicts: an assignment costs less than a call.
    counted_prompts: dict[int, None] = field(default_factory=dict)
    generating: dict[Generating, None] = field(default_factory=dict)
    _demands: list[Demand] | None = None
    _expected_prompt_tokens: int = 0

    def catch_up(self) -> None:
        """Counts the output so far of the attempts that are under way."""
        for sink in self.generating:
            sink.count_new_tokens()

    def demands(self) -> list[Demand]:
        """One for each job, once the request is prepared."""
        if not self._demands:
            self._demands = [job.demand() for job in self.jobs]
            pairs = zip(self.jobs, self._demands, strict=True)
            prompts = {job.prompt_index: demand.prompt_tokens for job, demand in pairs}
            self._expected_prompt_tokens = sum(prompts.values())
        return self._demands

    def expected_prompt_tokens(self) -> int:
        self.demands()
        return self._expected_prompt_tokens

    def tokens(self) -> int:
        """Prompt and output so far."""
        self.catch_up()
        return (self.prompt_tokens or self.uncounted_prompt_tokens()) + self.completion_tokens

    def uncounted_prompt_tokens(self) -> int:
        """An estimate, where a worker had the prompt and gave no count. A failure is free."""
        has_worked = self.attempts and (self.completion_tokens or not self.has_failed)
        return self.expected_prompt_tokens() if has_worked and not self.prompt_tokens else 0
