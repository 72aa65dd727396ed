"""Where a tenant's job stands among the priorities that use its pool."""

import math
from collections import defaultdict
from dataclasses import dataclass

from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.traffic.queue import LEVELS

# A priority counts as present for this long after its last request.
_PRESENT_SECONDS = 120.0
_KEPT_PER_REQUEST = 0.99


@dataclass(slots=True)
class _Recent:
    """The requests of one priority."""

    last: float = -math.inf
    prompt_tokens: float = 0.0  # of the longest, which fades


@dataclass(frozen=True, slots=True)
class Standing:
    level: int
    is_stream: bool  # whether its first token will show when its prefill has ended
    recent: list[_Recent]  # by level

    def yields(self, now: float) -> bool:
        """The lowest always does: the others may come at any moment, or through another peer."""
        return self.level == LEVELS["low"] or self.higher_prompt_tokens(now) < math.inf

    def is_urgent(self, now: float) -> bool:
        """Whether it comes first, and a lower priority may be keeping the workers busy."""
        lower = self.recent[self.level + 1 :]
        return any(each.last > now - _PRESENT_SECONDS for each in lower) and not self.yields(now)

    def higher_prompt_tokens(self, now: float) -> float:
        """A long prompt of a higher priority. Infinity if none is present."""
        higher = self.recent[: self.level]
        present = [each.prompt_tokens for each in higher if each.last > now - _PRESENT_SECONDS]
        return min(present, default=math.inf)


class RecentPriorities:
    def __init__(self) -> None:
        self._by_pool: dict[str, list[_Recent]] = defaultdict(lambda: [_Recent() for _ in LEVELS])

    def note(
        self, pool: Pool, level: int, prompt_tokens: int, now: float, *, is_stream: bool
    ) -> Standing:
        recent = self._by_pool[pool.name]
        own = recent[level]
        own.last, own.prompt_tokens = now, max(prompt_tokens, _KEPT_PER_REQUEST * own.prompt_tokens)
        return Standing(level, is_stream, recent)
