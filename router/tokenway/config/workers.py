"""Which workers the router has, by URL or as Kubernetes pods, and how it talks to them."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from tokenway.config.options import PORT, ConfigError, bounded, option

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


DISCOVERY = "Kubernetes"

_NAME = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_LABEL = re.compile(rf"(?P<key>([a-z0-9.-]+/)?{_NAME})==?(?P<value>({_NAME})?)", re.ASCII)
_NAMESPACE = re.compile("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


class _AddLabels(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        labels = dict(getattr(namespace, self.dest))
        for text in " ".join(values or ()).replace(",", " ").split():
            if not (label := _LABEL.fullmatch(text)):
                raise argparse.ArgumentError(self, f"takes labels like app=llama, not {text!r}")
            if labels.setdefault(label["key"], label["value"]) != label["value"]:
                raise argparse.ArgumentError(self, f"no pod has two values for {label['key']}")
        setattr(namespace, self.dest, labels)


def _selector(pods: str) -> dict[str, str]:
    summary = f"labels that {pods} all have"
    return option({}, DISCOVERY, summary, action=_AddLabels, nargs="+", metavar="KEY=VALUE")


@dataclass
class DiscoveryFlags(WorkerFlags):
    service_discovery: bool = option(False, DISCOVERY, "take ready pods as workers")
    selector: dict[str, str] = _selector("single workers")  # noqa: RUF009
    prefill_selector: dict[str, str] = _selector("prefill workers")  # noqa: RUF009
    decode_selector: dict[str, str] = _selector("decode workers")  # noqa: RUF009
    service_discovery_namespace: str | None = option(
        None, DISCOVERY, "where the pods are (default: every namespace)", metavar="NAME"
    )
    service_discovery_port: int = option(
        80, DISCOVERY, "port on which they serve", type=bounded(int, 1, 65535)
    )
    service_discovery_protocol: str = option(
        "auto",
        DISCOVERY,
        "what they speak; auto tells grpc from http",
        choices=["auto", "grpc", "http", "grpcs", "https"],
    )
    bootstrap_port_annotation: str = option(
        "sglang.ai/bootstrap-port", DISCOVERY, "where a prefill pod gives it", metavar="KEY"
    )

    def check(self) -> None:
        if not self.service_discovery:
            defaults = DiscoveryFlags()
            for name in (f.name for f in fields(defaults) if f.metadata["group"] == DISCOVERY):
                if getattr(self, name) != getattr(defaults, name):
                    raise ConfigError(f"--{name.replace('_', '-')} needs --service-discovery")
            return
        pair = "--prefill-selector and --decode-selector"
        has_pair = self.prefill_selector or self.decode_selector
        if self.pd_disaggregation and (self.selector or not has_pair):
            raise ConfigError(f"--pd-disaggregation takes {pair}, not --selector")
        if has_pair and not self.pd_disaggregation:
            raise ConfigError(f"{pair} need --pd-disaggregation")
        if not has_pair and not self.selector:
            raise ConfigError("--service-discovery needs --selector, or it would take every pod")
        prefill, decode = self.prefill_selector.items(), self.decode_selector.items()
        if prefill and decode and (prefill <= decode or decode <= prefill):
            raise ConfigError(f"{pair} must each have a label that the other lacks")
        namespace = self.service_discovery_namespace
        if namespace and not _NAMESPACE.fullmatch(namespace):
            raise ConfigError(f"--service-discovery-namespace: {namespace!r} is no namespace name")
