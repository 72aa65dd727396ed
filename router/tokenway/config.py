"""The router's settings. Flags keep the names that sglang-router and SMG give them."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenway.options import ConfigError, bounded, option

DEFAULT_PROMETHEUS_PORT = 29000
_port = bounded(int, 0, 65535)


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
    host: str = option("127.0.0.1", "Listening", "address to listen on")
    port: int = option(30000, "Listening", "port to listen on", type=_port)
    max_payload_size: int = option(512 * 2**20, "Listening", "largest request body, in bytes")

    worker_urls: list[str] = option([], "Workers", "workers, as grpc://HOST:PORT", metavar="URL")
    pd_disaggregation: bool = option(False, "Workers", "serve on prefill/decode pairs")
    prefill_urls: list[tuple[str, int | None]] = option(
        [],
        "Workers",
        "a prefill worker and its bootstrap port; repeat it for more",
        flag="prefill",
        action=_AppendPrefill,
        nargs="+",
        metavar=("URL", "BOOTSTRAP_PORT"),
    )
    decode_urls: list[str] = option(
        [],
        "Workers",
        "a decode worker; repeat it for more",
        flag="decode",
        nargs="+",
        metavar="URL",
    )
    grpc_transport: str = option(
        "http2",
        "Workers",
        "what carries Generate calls: the built-in HTTP/2 reader, or grpcio",
        choices=["http2", "grpcio"],
    )
    policy: str = option("least_load", "Workers", "round_robin, random or least_load")

    model_path: str | None = option(None, "Model", "folder or hub name of the model")
    tokenizer_path: str | None = option(
        None, "Model", "folder or hub name; else --model-path, else what the worker reports"
    )
    chat_template: str | None = option(
        None, "Model", "a template to use in place of the model's", metavar="FILE"
    )

    log_level: str = option(
        "info",
        "Observing",
        "least severe level to log",
        type=str.lower,
        choices=["debug", "info", "warn", "warning", "error"],
    )
    prometheus_host: str = option("127.0.0.1", "Observing", "address that serves /metrics")
    prometheus_port: int | None = option(
        None,
        "Observing",
        f"port that serves /metrics (default: {DEFAULT_PROMETHEUS_PORT}, if it is free)",
        type=_port,
    )

    def check(self) -> None:
        """Refuse settings that contradict each other."""
        if (self.prefill_urls or self.decode_urls) and not self.pd_disaggregation:
            raise ConfigError("--prefill and --decode need --pd-disaggregation")
        if self.worker_urls and self.pd_disaggregation:
            raise ConfigError("--pd-disaggregation takes --prefill and --decode, not --worker-urls")
