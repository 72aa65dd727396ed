"""Where a tenant's job stands among the priorities that use its pool."""

import math
from collections import defaultdict

from tokenway_pipeline.base.records import Record
from tokenway_pipeline.fleet import Pool
from tokenway_pipeline.traffic.queue import LEVELS
from tokenway_pipeline.traffic.tenants import Tenant

# A priority counts as present for this long after its last request.
_PRESENT_SECONDS = 300.0


class Standing(Record):
    level: int
    yields: bool  # whether it leaves room for a higher priority
    is_urgent: bool  # whether a lower priority may be keeping the workers busy


class RecentPriorities:
    def __init__(self) -> None:
        self._seen: dict[str, list[float]] = defaultdict(lambda: [-math.inf] * len(LEVELS))

    def note(self, pool: Pool, tenant: Tenant, now: float) -> Standing:
        """The lowest always yields: the others may come at any moment, or through another peer."""
        seen, level = self._seen[pool.name], LEVELS[tenant.priority]
        seen[level] = now
        present = [time > now - _PRESENT_SECONDS for time in seen]
        yields = tenant.priority == "low" or any(present[:level])
        return Standing(level, yields, not yields and any(present[level + 1 :]))
