"""What the operator chose for a worker, whichever engine it runs. Names follow SGLang's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from tokenway.config.options import PORT, bounded, option
from tokenway.fleet.hub import DEFAULT_MODEL

Role = Literal["null", "prefill", "decode"]
# The groups of --help.
WORKER, SGLANG, SIMULATOR = "worker", "with --engine sglang", "with --engine sim"


def number(kind: Callable[[str], float], low: float, high: float = 2**31 - 1) -> dict[str, Any]:
    """The arguments to `option` for a number in a range."""
    return {"type": bounded(kind, low, high), "metavar": "N"}


@dataclass(frozen=True, slots=True)
class WorkerSettings:
    host: str = option("127.0.0.1", WORKER, "the address to listen on")
    port: int = option(31000, WORKER, "0 picks a free one", type=PORT)
    protocol: Literal["grpc", "http"] = option(
        "grpc", WORKER, "which of SGLang's", choices=("grpc", "http")
    )
    api_key: str | None = option(
        None, WORKER, "require it as a bearer token", secret=True, metavar="KEY"
    )
    ssl_certfile: str | None = option(
        None, WORKER, "serve TLS with this certificate chain", metavar="PEM"
    )
    ssl_keyfile: str | None = option(
        None, WORKER, "its key (default: in the certificate's file)", metavar="PEM"
    )
    ssl_ca_certs: str | None = option(
        None, WORKER, "require a client certificate from these CAs", metavar="PEM"
    )

    model_path: str = option(DEFAULT_MODEL, WORKER, "a folder or a hub name")
    tokenizer_path: str | None = option(
        None, WORKER, "a folder or a hub name (default: the model's)"
    )
    served_model_name: str | None = option(
        None, WORKER, "the name to report (default: --model-path)"
    )
    context_length: int | None = option(
        None, WORKER, "in tokens (default: the model's)", **number(int, 7)
    )
    weight_version: str = option("default", WORKER, "the version to report")
    sampling_defaults: Literal["model", "openai"] = option(
        "model",
        WORKER,
        "whether a chat takes those of generation_config.json",
        choices=("model", "openai"),
    )
    skip_tokenizer_init: bool = option(
        False, WORKER, "load no tokenizer, and so refuse stop strings and min_new_tokens"
    )

    stream_interval: int = option(
        1, WORKER, "tokens in a chunk, unless the request says", **number(int, 1)
    )
    complete_repeats: Literal["last-chunk", "everything"] = option(
        "last-chunk",
        WORKER,
        "what ends a stream: as in SGLang's Python servicer, or its Rust one",
        choices=("last-chunk", "everything"),
    )
    incremental_streaming_output: bool = option(
        False, WORKER, "an event of /generate holds only what is new, not everything so far"
    )
    stock_protocol: bool = option(
        False, WORKER, "neither announce nor read the RL extension, as a stock SGLang worker"
    )
    hide_throughput: bool = option(
        False, WORKER, "report a gen_throughput of 0, as an engine that does not measure it"
    )
    random_seed: int | None = option(
        None, WORKER, "for sampling, and for the rates of faults", **number(int, 0)
    )

    disaggregation_mode: Role = option(
        "null",
        WORKER,
        "the worker's role in a pair, or null for a single worker",
        choices=get_args(Role),
    )
    disaggregation_bootstrap_port: int = option(
        8998, WORKER, "where prefill meets decode", type=PORT
    )
    disaggregation_timeout: float = option(
        300.0, WORKER, "seconds a leg waits for the other", **number(float, 0)
    )

    engine_http_port: int | None = option(
        None,
        SGLANG,
        "also serve SGLang's own HTTP API, through which a trainer updates the weights",
        **number(int, 1, 65535),
    )
