"""How a failed request is tried again."""

from dataclasses import dataclass

from tokenway.options import bounded, option
from tokenway_pipeline.settings import RetrySettings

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
