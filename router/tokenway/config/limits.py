"""How long a request may take, and how many are served at once."""

import math
from dataclasses import dataclass

from tokenway.options import COUNT, INTERVAL, bounded, option
from tokenway_pipeline.settings import AdmissionSettings, TimeLimits

TIME, OVERLOAD = "Time limits (0 for none)", "Overload"


@dataclass
class LimitFlags:
    connect_timeout_secs: float = option(10.0, TIME, "to reach a worker; never 0", type=INTERVAL)
    first_token_timeout_secs: float = option(3600.0, TIME, "until a worker's first token")
    inter_token_timeout_secs: float = option(600.0, TIME, "between a worker's tokens")
    request_timeout_secs: float = option(0.0, TIME, "for a whole request, with its retries")
    sse_keepalive_secs: float = option(15.0, TIME, "of silence before a stream gets a comment")
    shutdown_grace_period_secs: float = option(180.0, TIME, "for open requests after SIGTERM")

    max_concurrent_requests: int = option(
        65536, OVERLOAD, "requests served at once; -1 for no limit", type=bounded(int, -1)
    )
    queue_size: int = option(100, OVERLOAD, "requests that may wait beyond those")
    queue_timeout_secs: float = option(60.0, OVERLOAD, "how long they may wait")
    rate_limit_tokens_per_second: float | None = option(
        None, OVERLOAD, "requests admitted each second", type=bounded(float, 0), metavar="N"
    )
    max_payload_size: int = option(
        128 * 2**20, OVERLOAD, "largest request body in bytes, once decompressed", type=COUNT
    )

    def time_limits(self) -> TimeLimits:
        return TimeLimits(
            first_token=self.first_token_timeout_secs or math.inf,
            between_tokens=self.inter_token_timeout_secs or math.inf,
            request=self.request_timeout_secs or math.inf,
        )

    def admission_settings(self) -> AdmissionSettings:
        most = self.max_concurrent_requests
        return AdmissionSettings(
            max_concurrent=most if most > 0 else 2**63,
            queue_size=self.queue_size,
            queue_timeout=self.queue_timeout_secs,
            per_second=self.rate_limit_tokens_per_second,
        )
