"""The router's settings. Flags keep the names that sglang-router and SMG give them."""

import argparse
import math
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenway.backends.transports.endpoint import ClientTls
from tokenway.options import ConfigError, bounded, option
from tokenway_pipeline.settings import AdmissionSettings, BreakerSettings, RetrySettings, TimeLimits

DEFAULT_PROMETHEUS_PORT = 29000
_port = bounded(int, 0, 65535)
_count = bounded(int, 1)
_interval = bounded(float, 0.001)

LISTENING, WORKERS, ROUTING, MODEL = "Listening", "Workers", "Routing", "Model"
RETRIES, HEALTH, TIME, OVERLOAD = "Retries", "Health", "Time limits (0 for none)", "Overload"
ACCESS, OBSERVING = "Access", "Observing"


class _AppendPrefill(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        url, *rest = [str(value) for value in values or ()]
        try:
            [port] = [None if text.lower() == "none" else _port(text) for text in rest] or [None]
        except (ValueError, argparse.ArgumentTypeError):
            raise argparse.ArgumentError(
                self, f"takes one URL and perhaps a bootstrap port, not {' '.join(rest)!r} after it"
            ) from None
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), (url, port)])


@dataclass
class RouterConfig:
    host: str = option("127.0.0.1", LISTENING, "address to listen on")
    port: int = option(30000, LISTENING, "port to listen on", type=_port)

    worker_urls: list[str] = option([], WORKERS, "grpc:// or http:// workers", metavar="URL")
    pd_disaggregation: bool = option(False, WORKERS, "serve on prefill/decode pairs")
    prefill_urls: list[tuple[str, int | None]] = option(
        [],
        WORKERS,
        "a prefill worker and its bootstrap port; repeat it for more",
        flag="prefill",
        action=_AppendPrefill,
        nargs="+",
        metavar=("URL", "BOOTSTRAP_PORT"),
    )
    decode_urls: list[str] = option(
        [], WORKERS, "a decode worker; repeat it for more", flag="decode", nargs="+", metavar="URL"
    )
    grpc_transport: str = option(
        "http2",
        WORKERS,
        "what carries Generate calls: the built-in HTTP/2 reader, or grpcio",
        choices=["http2", "grpcio"],
    )
    strict_outputs: bool = option(
        False, WORKERS, "check relayed replies in full, and answer any mismatch with a 502"
    )

    policy: str = option("cost", ROUTING, "how a worker is chosen; see docs/routing.md")
    prefill_policy: str | None = option(None, ROUTING, "for prefill workers; else --policy")
    decode_policy: str | None = option(None, ROUTING, "for decode workers; else --policy")
    load_monitor_interval: float = option(
        10.0, ROUTING, "seconds between the workers' load reports; 0 for none"
    )
    max_tree_size: int = option(
        2**26, ROUTING, "most tokens in the prefix index for one worker", type=_count
    )
    eviction_interval_secs: int | None = option(
        None, ROUTING, "has no effect: the index evicts as it fills", type=int, metavar="N"
    )
    cache_threshold: float = option(
        0.3, ROUTING, "share of a prompt that cache_aware calls a match", type=bounded(float, 0, 1)
    )
    balance_abs_threshold: int = option(64, ROUTING, "gap in requests at which it balances instead")
    balance_rel_threshold: float = option(1.5, ROUTING, "ratio that the loads must also exceed")
    dp_aware: bool = option(False, ROUTING, "choose among each worker's data-parallel ranks")
    assignment_mode: str = option(
        "random",
        ROUTING,
        "where the manual policy puts a new routing key",
        choices=["random", "min_load", "min_group"],
    )
    max_idle_secs: float = option(14400.0, ROUTING, "how long it remembers an unused key")

    model_path: str | None = option(None, MODEL, "folder or hub name of the model")
    tokenizer_path: str | None = option(
        None, MODEL, "folder or hub name; else --model-path, else what the worker reports"
    )
    chat_template: str | None = option(
        None, MODEL, "a template to use in place of the model's", metavar="FILE"
    )
    tool_call_parser: str | None = option(
        None, MODEL, "the format of its tool calls; else told from the template", metavar="NAME"
    )
    reasoning_parser: str | None = option(
        None, MODEL, "the format of its reasoning; else told from the template", metavar="NAME"
    )

    retry_max_retries: int = option(5, RETRIES, "attempts at a request, the first included")
    retry_initial_backoff_ms: float = option(50.0, RETRIES, "pause before the second attempt")
    retry_max_backoff_ms: float = option(30000.0, RETRIES, "longest pause")
    retry_backoff_multiplier: float = option(1.5, RETRIES, "growth of the pause")
    retry_jitter_factor: float = option(
        0.2, RETRIES, "share by which a pause varies", type=bounded(float, 0, 1)
    )
    disable_retries: bool = option(False, RETRIES, "neither retry nor resume")

    health_check_interval_secs: float = option(5.0, HEALTH, "between probes", type=_interval)
    health_check_timeout_secs: float = option(30.0, HEALTH, "for one probe", type=_interval)
    health_failure_threshold: int = option(3, HEALTH, "failed probes that eject", type=_count)
    health_success_threshold: int = option(2, HEALTH, "good probes that restore", type=_count)
    health_check_endpoint: str = option("/health", HEALTH, "path to probe on HTTP workers")
    disable_health_check: bool = option(False, HEALTH, "send no health probes")
    worker_startup_timeout_secs: float = option(
        20.0, HEALTH, "how long POST /workers waits for a worker that answers but is not ready"
    )
    worker_startup_check_interval: float = option(
        1.0, HEALTH, "longest pause between probes of a worker that is down", type=_interval
    )
    cb_failure_threshold: int = option(
        5, HEALTH, "failed requests in a row that eject", type=_count
    )
    cb_success_threshold: int = option(2, HEALTH, "good trials that restore", type=_count)
    cb_timeout_duration_secs: float = option(
        5.0, HEALTH, "pause before a trial; it doubles when one fails", type=_interval
    )
    cb_window_duration_secs: float = option(120.0, HEALTH, "how long a failure is remembered")
    disable_circuit_breaker: bool = option(False, HEALTH, "never eject for failed requests")

    connect_timeout_secs: float = option(10.0, TIME, "to reach a worker; never 0", type=_interval)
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
        128 * 2**20, OVERLOAD, "largest request body in bytes, once decompressed", type=_count
    )

    api_key: str | None = option(None, ACCESS, "key that clients must send", secret=True)
    admin_api_key: str | None = option(
        None, ACCESS, "key for the admin routes; else --api-key", secret=True
    )
    worker_api_key: str | None = option(None, ACCESS, "key to send to workers", secret=True)
    server_cert_path: str | None = option(
        None, ACCESS, "certificate with which to serve HTTPS", flag="tls_cert_path", metavar="FILE"
    )
    server_key_path: str | None = option(
        None, ACCESS, "its key", flag="tls_key_path", metavar="FILE"
    )
    ca_cert_paths: list[str] = option(
        [], ACCESS, "authorities to trust for grpcs:// and https:// workers", metavar="FILE"
    )
    client_cert_path: str | None = option(
        None, ACCESS, "certificate to show workers", metavar="FILE"
    )
    client_key_path: str | None = option(None, ACCESS, "its key", metavar="FILE")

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
        type=_port,
    )

    def check(self) -> None:
        """Refuse settings that contradict each other, or that name unusable files."""
        if (self.prefill_urls or self.decode_urls) and not self.pd_disaggregation:
            raise ConfigError("--prefill and --decode need --pd-disaggregation")
        if self.worker_urls and self.pd_disaggregation:
            raise ConfigError("--pd-disaggregation takes --prefill and --decode, not --worker-urls")
        if not self.health_check_endpoint.startswith("/") or self.health_check_endpoint[1:2] == "/":
            raise ConfigError("--health-check-endpoint must be a path, such as /health")
        for name in ("api_key", "admin_api_key", "worker_api_key"):
            key = getattr(self, name)
            if key is not None and not (
                key.isascii() and key.isprintable() and key.strip() == key != ""
            ):
                flag = name.replace("_", "-")
                raise ConfigError(
                    f"--{flag} must be printable ASCII, not empty, with no outer space"
                )
        try:
            if self.ca_cert_paths or self.client_cert_path or self.client_key_path:
                self.worker_tls().context()
        except (OSError, ValueError) as error:
            flags = "--ca-cert-paths, --client-cert-path, --client-key-path"
            raise ConfigError(f"{flags}: {error}") from None

    def server_tls(self) -> ssl.SSLContext | None:
        if not self.server_cert_path and not self.server_key_path:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.server_cert_path or "", self.server_key_path)
        except OSError as error:
            raise ConfigError(f"--tls-cert-path, --tls-key-path: {error}") from None
        return context

    def worker_tls(self) -> ClientTls:
        return ClientTls(tuple(self.ca_cert_paths), self.client_cert_path, self.client_key_path)

    def time_limits(self) -> TimeLimits:
        return TimeLimits(
            first_token=self.first_token_timeout_secs or math.inf,
            between_tokens=self.inter_token_timeout_secs or math.inf,
            request=self.request_timeout_secs or math.inf,
        )

    def retry_settings(self) -> RetrySettings:
        return RetrySettings(
            max_attempts=1 if self.disable_retries else self.retry_max_retries,
            initial_backoff=self.retry_initial_backoff_ms / 1000,
            max_backoff=self.retry_max_backoff_ms / 1000,
            multiplier=self.retry_backoff_multiplier,
            jitter=self.retry_jitter_factor,
        )

    def breaker_settings(self) -> BreakerSettings | None:
        if self.disable_circuit_breaker:
            return None
        return BreakerSettings(
            failures_to_eject=self.cb_failure_threshold,
            successes_to_restore=self.cb_success_threshold,
            first_pause=self.cb_timeout_duration_secs,
            window=self.cb_window_duration_secs,
        )

    def admission_settings(self) -> AdmissionSettings:
        most = self.max_concurrent_requests
        return AdmissionSettings(
            max_concurrent=most if most > 0 else 2**63,
            queue_size=self.queue_size,
            queue_timeout=self.queue_timeout_secs,
            per_second=self.rate_limit_tokens_per_second,
        )
