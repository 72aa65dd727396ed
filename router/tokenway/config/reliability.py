"""Retries, health checks, time limits and admission."""

import math
from dataclasses import dataclass

from tokenway.config.options import COUNT, INTERVAL, ConfigError, bounded, option
from tokenway_pipeline.base.settings import (
    AdmissionSettings,
    BreakerSettings,
    RetrySettings,
    TimeLimits,
)

RETRIES = "Retries"


@dataclass
class RetryFlags:
    retry_max_retries: int = option(5, RETRIES, "attempts at a request, the first included")
    retry_initial_backoff_ms: float = option(50.0, RETRIES, "pause before the second attempt")
    retry_max_backoff_ms: float = option(30000.0, RETRIES, "longest pause")
    retry_backoff_multiplier: float = option(1.5, RETRIES, "growth of the pause")
    retry_jitter_factor: float = option(
        0.2, RETRIES, "share by which a pause varies", type=bounded(float, 0, 1)
    )
    disable_retries: bool = option(False, RETRIES, "neither retry nor resume")

    def retry_settings(self) -> RetrySettings:
        return RetrySettings(
            max_attempts=1 if self.disable_retries else self.retry_max_retries,
            initial_backoff=self.retry_initial_backoff_ms / 1000,
            max_backoff=self.retry_max_backoff_ms / 1000,
            multiplier=self.retry_backoff_multiplier,
            jitter=self.retry_jitter_factor,
        )


HEALTH = "Health"


@dataclass
class HealthFlags:
    health_check_interval_secs: float = option(5.0, HEALTH, "between probes", type=INTERVAL)
    health_check_timeout_secs: float = option(30.0, HEALTH, "for one probe", type=INTERVAL)
    health_failure_threshold: int = option(3, HEALTH, "failed probes that eject", type=COUNT)
    health_success_threshold: int = option(2, HEALTH, "good probes that restore", type=COUNT)
    health_check_endpoint: str = option("/health", HEALTH, "path to probe on HTTP workers")
    disable_health_check: bool = option(False, HEALTH, "send no health probes")
    worker_startup_timeout_secs: float = option(
        20.0, HEALTH, "how long POST /workers waits for a worker that answers but is not ready"
    )
    worker_startup_check_interval: float = option(
        1.0, HEALTH, "longest pause between probes of a worker that is down", type=INTERVAL
    )
    cb_failure_threshold: int = option(5, HEALTH, "failed requests in a row that eject", type=COUNT)
    cb_success_threshold: int = option(2, HEALTH, "good trials that restore", type=COUNT)
    cb_timeout_duration_secs: float = option(
        5.0, HEALTH, "pause before a trial; it doubles when one fails", type=INTERVAL
    )
    cb_window_duration_secs: float = option(120.0, HEALTH, "how long a failure is remembered")
    disable_circuit_breaker: bool = option(False, HEALTH, "never eject for failed requests")

    def check(self) -> None:
        if not self.health_check_endpoint.startswith("/") or self.health_check_endpoint[1:2] == "/":
            raise ConfigError("--health-check-endpoint must be a path, such as /health")

    def breaker_settings(self) -> BreakerSettings | None:
        if self.disable_circuit_breaker:
            return None
        return BreakerSettings(
            failures_to_eject=self.cb_failure_threshold,
            successes_to_restore=self.cb_success_threshold,
            first_pause=self.cb_timeout_duration_secs,
            window=self.cb_window_duration_secs,
        )


TIME, OVERLOAD = "Time limits (0 for none)", "Overload"


@dataclass(frozen=True, slots=True)
class ClientLimits:
    """In seconds, but for the last."""

    head: float = math.inf
    idle: float = math.inf
    body_stall: float = math.inf
    reply_stall: float = math.inf
    pending_body_bytes: int = 2**63


@dataclass
class LimitFlags:
    connect_timeout_secs: float = option(10.0, TIME, "to reach a worker; never 0", type=INTERVAL)
    first_token_timeout_secs: float = option(3600.0, TIME, "until a worker's first token")
    inter_token_timeout_secs: float = option(600.0, TIME, "between a worker's tokens")
    request_timeout_secs: float = option(0.0, TIME, "for a whole request, with its retries")
    sse_keepalive_secs: float = option(15.0, TIME, "of silence before a stream gets a comment")
    shutdown_grace_period_secs: float = option(180.0, TIME, "for open requests after SIGTERM")
    header_read_timeout_secs: float = option(300.0, TIME, "for a client to send a request's head")
    # Above the hour for which load balancers can be set to keep theirs.
    idle_connection_timeout_secs: float = option(3630.0, TIME, "between a connection's requests")
    stream_body_stall_timeout_secs: float = option(300.0, TIME, "of silence in a request's body")
    reply_stall_timeout_secs: float = option(600.0, TIME, "for a client that has stopped reading")
    process_hang_timeout_secs: float = option(
        60.0, TIME, "until one of --processes that is silent is replaced"
    )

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
    max_pending_body_bytes: int = option(
        2**30, OVERLOAD, "total of half-read bodies, past which large ones take turns", type=COUNT
    )

    def client_limits(self) -> ClientLimits:
        return ClientLimits(
            head=self.header_read_timeout_secs or math.inf,
            idle=self.idle_connection_timeout_secs or math.inf,
            body_stall=self.stream_body_stall_timeout_secs or math.inf,
            reply_stall=self.reply_stall_timeout_secs or math.inf,
            pending_body_bytes=self.max_pending_body_bytes,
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
