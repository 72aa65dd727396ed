"""What one router made of one plan. `--json` writes these as they are."""

from collections import Counter
from dataclasses import dataclass, field

from stress.holdings import Holdings


@dataclass(frozen=True, slots=True)
class Mishap:
    request: str
    what: str


@dataclass(slots=True)
class Outcome:
    router: str
    layout: str
    faults: Counter[str] = field(default_factory=Counter)
    identical: int = 0
    failed: list[Mishap] = field(default_factory=list)
    different: list[Mishap] = field(default_factory=list)
    hung_up: int = 0
    left_out: list[Mishap] = field(default_factory=list)
    """Requests with no repeatable reply even without faults."""
    resumed: int | None = None
    restarted: int | None = None
    slow_recoveries: int = 0
    """Waves after which the router did not take every worker back in time."""
    before: Holdings | None = None
    after: Holdings | None = None
    log_tail: str = ""

    @property
    def is_flawless(self) -> bool:
        leaked = self.after is None or self.before is None or self.after.exceeds(self.before)
        return not (
            self.failed or self.different or self.left_out or self.slow_recoveries or leaked
        )
