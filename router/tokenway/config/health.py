"""When a worker is ejected, and when it is restored."""

from dataclasses import dataclass

from tokenway.options import COUNT, INTERVAL, ConfigError, option
from tokenway_pipeline.settings import BreakerSettings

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
