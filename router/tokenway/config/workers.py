"""Which workers the router starts with, and how it talks to them."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenway.options import PORT, ConfigError, option

WORKERS = "Workers"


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
            [port] = [None if text.lower() == "none" else PORT(text) for text in rest] or [None]
        except (ValueError, argparse.ArgumentTypeError):
            raise argparse.ArgumentError(
                self, f"takes one URL and perhaps a bootstrap port, not {' '.join(rest)!r} after it"
            ) from None
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), (url, port)])


@dataclass
class WorkerFlags:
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

    def check(self) -> None:
        if (self.prefill_urls or self.decode_urls) and not self.pd_disaggregation:
            raise ConfigError("--prefill and --decode need --pd-disaggregation")
        if self.worker_urls and self.pd_disaggregation:
            raise ConfigError("--pd-disaggregation takes --prefill and --decode, not --worker-urls")
