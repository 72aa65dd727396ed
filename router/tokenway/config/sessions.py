"""The limits on RL sessions."""

from dataclasses import dataclass

from tokenway.config.options import COUNT, bounded, option
from tokenway_pipeline.base.settings import SessionLimits

SESSIONS = "RL sessions"
_THIRTY_DAYS = 2_592_000


@dataclass
class SessionFlags:
    max_sessions: int = option(10_000, SESSIONS, "most sessions that are open at once", type=COUNT)
    session_max_age_secs: float = option(
        86400.0,
        SESSIONS,
        "how long after its creation a session ends",
        type=bounded(float, 0.001, _THIRTY_DAYS),
    )
    session_max_mb: float = option(
        250.0,
        SESSIONS,
        "most that one session takes in the store, with its expert rows",
        type=bounded(float, 0.001, 10**7),
    )

    def session_limits(self) -> SessionLimits:
        most_bytes = int(self.session_max_mb * 1e6)
        return SessionLimits(self.session_max_age_secs, most_bytes, self.max_sessions)
