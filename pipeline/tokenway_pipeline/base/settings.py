"""What the operator can tune in the pipeline. The router's flags give the values."""

from dataclasses import dataclass

ROUTING_KEY_HEADERS = ("X-SMG-Routing-Key", "X-Session-ID", "session-id")


@dataclass(frozen=True, slots=True)
class ImageSettings:
    """For the images that go to gRPC workers."""

    hosts: frozenset[str] = (
        frozenset()
    )  # that a URL may name, as `host` or `host:port`, in lower case
    max_count: int = 100
    max_bytes: int = 64 << 20  # of one request's URLs together


@dataclass(frozen=True, slots=True)
class RequestSettings:
    """How every request is read."""

    routing_key_headers: tuple[str, ...] = ROUTING_KEY_HEADERS  # the first that is set counts
    stops_skip_reasoning: bool = False
    images: ImageSettings = ImageSettings()
    tokenize_in_router: bool = False  # for HTTP workers too, where they take samples
    has_tenants: bool = False
    isolates_caches: bool = False  # whether each tenant has its own cache salt


@dataclass(frozen=True, slots=True)
class TimeLimits:
    """In seconds. Infinity turns one off."""

    first_token: float
    between_tokens: float
    request: float


@dataclass(frozen=True, slots=True)
class RetrySettings:
    max_attempts: int
    initial_backoff: float
    max_backoff: float
    multiplier: float
    jitter: float


@dataclass(frozen=True, slots=True)
class BreakerSettings:
    failures_to_eject: int
    successes_to_restore: int
    first_pause: float
    window: float  # a failure older than this is forgotten


@dataclass(frozen=True, slots=True)
class AdmissionSettings:
    max_concurrent: int
    queue_size: int
    queue_timeout: float
    per_second: float | None


@dataclass(frozen=True, slots=True)
class SessionLimits:
    max_age: float  # in seconds, from its creation
    max_bytes: int  # of one session in the store
    max_count: int  # of the open sessions
