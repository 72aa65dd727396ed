"""What one router made of one plan. `--json` writes it as it is, and the report as Markdown."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from lib.benchmark.report import table
from lib.stress.router_client import Resources


@dataclass(frozen=True, slots=True)
class BadReply:
    request: str
    what: str


@dataclass(slots=True)
class Outcome:
    router: str
    layout: str
    faults: Counter[str] = field(default_factory=Counter)
    identical: int = 0
    failed: list[BadReply] = field(default_factory=list)
    different: list[BadReply] = field(default_factory=list)
    hung_up: int = 0
    left_out: list[BadReply] = field(default_factory=list)
    """Requests with no repeatable reply even without faults."""
    resumed: int | None = None
    restarted: int | None = None
    poisons: int = 0
    unready: int = 0
    """How many of the poison requests left the router unready."""
    stuck: int = 0
    """Clients that stopped sending or reading, and stayed connected."""
    stuck_kept: int = 0
    slow_recoveries: int = 0
    """Waves after which the router did not take every worker back in time."""
    before: Resources | None = None
    after: Resources | None = None
    log_tail: str = ""

    @property
    def is_flawless(self) -> bool:
        leaked = self.after is None or self.before is None or self.after.exceeds(self.before)
        return not (
            self.failed
            or self.different
            or self.left_out
            or self.slow_recoveries
            or self.unready
            or self.stuck_kept
            or leaked
        )


def markdown(outcomes: Sequence[Outcome]) -> str:
    figures = table(
        ["", *map(_title, outcomes)],
        ([label, *(_cell(read(each)) for each in outcomes)] for label, read in _LINES.items()),
    )
    examples = "\n".join(line for each in outcomes for line in _examples(each))
    return f"{figures}\n\n{examples}".strip()


def _title(outcome: Outcome) -> str:
    return f"{outcome.router}, {outcome.layout}"


def _cell(value: int | str | None) -> str:
    if value is None:
        return "–"
    return value if isinstance(value, str) else f"{value:,}"


def _before_and_after(name: str, outcome: Outcome) -> str:
    return " → ".join(_cell(getattr(each, name)) for each in (outcome.before, outcome.after))


def _examples(outcome: Outcome) -> Iterator[str]:
    """The commonest reasons. The JSON file has every request."""
    kinds = {"failed": outcome.failed, "different": outcome.different, "left out": outcome.left_out}
    for kind, replies in kinds.items():
        reasons = Counter(f"{' '.join(each.what.split()):.170}" for each in replies)
        for reason, count in reasons.most_common(3):
            yield f"- {_title(outcome)}, {count:,} {kind}: {reason}"


_LINES: dict[str, Callable[[Outcome], int | str | None]] = {
    "Workers killed": lambda outcome: outcome.faults["kill"],
    "Workers frozen, then thawed": lambda outcome: outcome.faults["freeze"],
    "Workers frozen, then killed": lambda outcome: outcome.faults["freeze, then kill"],
    "Workers hung, in half-dead pairs": lambda outcome: outcome.faults["hang"],
    "Poison requests, each sent three times": lambda outcome: outcome.poisons,
    "Times that one left the router unready": lambda outcome: outcome.unready,
    "Replies identical to the fault-free one": lambda outcome: outcome.identical,
    "**Lost: an error, or no end**": lambda outcome: len(outcome.failed),
    "**Lost: a different reply**": lambda outcome: len(outcome.different),
    "Clients that hung up": lambda outcome: outcome.hung_up,
    "Left out: fails or varies even without faults": lambda outcome: len(outcome.left_out),
    "Outputs resumed on another worker": lambda outcome: outcome.resumed,
    "Outputs started again": lambda outcome: outcome.restarted,
    "Clients that stopped sending or reading": lambda outcome: outcome.stuck,
    "Of those, never cut off": lambda outcome: outcome.stuck_kept,
    "Times a worker was not taken back": lambda outcome: outcome.slow_recoveries,
    "Router's load, idle → after": partial(_before_and_after, "load"),
    "Router's tasks": partial(_before_and_after, "tasks"),
    "Router's sockets": partial(_before_and_after, "sockets"),
    "Requests on the workers": partial(_before_and_after, "on_workers"),
}
