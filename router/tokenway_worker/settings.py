"""What the operator chose for a worker, whichever engine it runs."""

from dataclasses import dataclass
from typing import Literal

from tokenway.fleet.hub import DEFAULT_MODEL

Role = Literal["null", "prefill", "decode"]


@dataclass(frozen=True, slots=True)
class WorkerSettings:
    """Each field is the flag of the same name."""

    host: str = "127.0.0.1"
    port: int = 31000
    protocol: Literal["grpc", "http"] = "grpc"
    api_key: str | None = None
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    model_path: str = DEFAULT_MODEL
    tokenizer_path: str | None = None
    served_model_name: str | None = None
    context_length: int | None = None
    weight_version: str = "default"
    sampling_defaults: Literal["model", "openai"] = "model"
    skip_tokenizer_init: bool = False
    stream_interval: int = 1
    complete_repeats: Literal["last-chunk", "everything"] = "last-chunk"
    incremental_streaming_output: bool = False
    stock_protocol: bool = False
    hide_throughput: bool = False
    random_seed: int | None = None
    disaggregation_mode: Role = "null"
    disaggregation_bootstrap_port: int = 8998
    disaggregation_timeout: float = 300.0
    engine_http_port: int | None = None
