"""Logs and metrics."""

from dataclasses import dataclass

from tokenway.options import PORT, option

OBSERVING = "Observing"
DEFAULT_PROMETHEUS_PORT = 29000


@dataclass
class ObservingFlags:
    log_level: str = option(
        "info",
        OBSERVING,
        "least severe level to log",
        type=str.lower,
        choices=["debug", "info", "warn", "warning", "error"],
    )
    prometheus_host: str = option("127.0.0.1", OBSERVING, "address that serves /metrics")
    prometheus_port: int | None = option(
        None,
        OBSERVING,
        f"port that serves /metrics (default: {DEFAULT_PROMETHEUS_PORT}, if it is free)",
        type=PORT,
    )
