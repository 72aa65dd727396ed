"""The limits on RL sessions, and their defaults."""

from dataclasses import dataclass
from typing import Any

from tokenway.config.options import COUNT, ConfigError, bounded, option
from tokenway_pipeline.base.errors import TokenwayError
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
    session_defaults: str | None = option(
        None, SESSIONS, "the fields that a POST /sessions leaves out", metavar="JSON"
    )

    def check(self) -> None:
        self.default_session_fields()

    def default_session_fields(self) -> dict[str, Any]:
        if not self.session_defaults:
            return {}
        from tokenway_pipeline.preparation.bodies import parse_object, validate
        from tokenway_pipeline.sessions.options import SessionOptions

        try:
            fields: dict[str, Any] = parse_object(self.session_defaults.encode())
            options = validate(SessionOptions, fields)
        except TokenwayError as error:
            raise ConfigError(f"--session-defaults: {error.message}") from None
        for name in options.model_extra or ():
            raise ConfigError(f"--session-defaults: {name} is not a field of POST /sessions")
        if options.session_id:
            raise ConfigError("--session-defaults: each session needs a session_id of its own")
        return fields

    def session_limits(self) -> SessionLimits:
        most_bytes = int(self.session_max_mb * 1e6)
        return SessionLimits(self.session_max_age_secs, most_bytes, self.max_sessions)
