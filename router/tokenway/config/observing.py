"""Logs, metrics and traces."""

from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from tokenway.config.options import PORT, ConfigError, option

OBSERVING = "Observing"
DEFAULT_PROMETHEUS_PORT = 29000
_DEFAULT_COLLECTOR = "localhost:4317"


@dataclass
class ObservingFlags:
    log_level: str = option(
        "info",
        OBSERVING,
        "least severe level to log",
        type=str.lower,
        choices=["debug", "info", "warn", "warning", "error"],
    )
    log_json: bool = option(False, OBSERVING, "log in JSON, with a line for each request")
    prometheus_host: str = option("127.0.0.1", OBSERVING, "address that serves /metrics")
    prometheus_port: int | None = option(
        None,
        OBSERVING,
        f"port that serves /metrics (default: {DEFAULT_PROMETHEUS_PORT}, if it is free)",
        type=PORT,
    )
    enable_trace: bool = option(False, OBSERVING, "send OpenTelemetry traces; needs the extra")
    otlp_traces_endpoint: str = option(
        _DEFAULT_COLLECTOR, OBSERVING, "their collector, by OTLP over gRPC", metavar="HOST:PORT"
    )

    def check(self) -> None:
        if self.enable_trace:
            self.collector_url()
        elif self.otlp_traces_endpoint != _DEFAULT_COLLECTOR:
            raise ConfigError("--otlp-traces-endpoint needs --enable-trace")

    def collector_url(self) -> str:
        given = self.otlp_traces_endpoint.strip().rstrip("/")
        url = given if "://" in given else f"http://{given}"
        with suppress(ValueError):
            parts = urlsplit(url)
            is_bare = url.endswith(parts.netloc) and "@" not in url
            if parts.scheme in ("http", "https") and parts.hostname and is_bare and parts.port != 0:
                return url
        raise ConfigError(
            "--otlp-traces-endpoint must be like HOST:PORT or https://HOST:PORT, with no path: "
            "traces go by OTLP over gRPC"
        )
