"""The flags of `tokenway worker`, as arguments to `add_argument`. Names follow SGLang's."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any

from tokenway.config.options import bounded
from tokenway_worker.engines.simulator.settings import Fault, SimulatorSettings, parse_fault
from tokenway_worker.settings import WorkerSettings

_WORKER, _SIMULATOR = WorkerSettings(), SimulatorSettings()


def _number(kind: Callable[[str], float], low: float, high: float = 2**31 - 1) -> dict[str, Any]:
    return {"type": bounded(kind, low, high), "metavar": "N"}


def _fault(text: str) -> Fault:
    try:
        return parse_fault(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


WORKER_FLAGS: dict[str, dict[str, Any]] = {
    "--host": {"help": f"the address to listen on (default: {_WORKER.host})"},
    "--port": _number(int, 0, 65535) | {"help": f"0 picks a free one (default: {_WORKER.port})"},
    "--protocol": {"choices": ("grpc", "http"), "help": "which of SGLang's (default: grpc)"},
    "--api-key": {"metavar": "KEY", "help": "require it as a bearer token"},
    "--ssl-certfile": {"metavar": "PEM", "help": "serve TLS with this certificate chain"},
    "--ssl-keyfile": {"metavar": "PEM", "help": "its key (default: in the certificate's file)"},
    "--ssl-ca-certs": {"metavar": "PEM", "help": "require a client certificate from these CAs"},
    "--model-path": {"help": f"a folder or a hub name (default: {_WORKER.model_path})"},
    "--tokenizer-path": {"help": "a folder or a hub name (default: the model's)"},
    "--served-model-name": {"help": "the name to report (default: --model-path)"},
    "--context-length": _number(int, 7) | {"help": "in tokens (default: the model's)"},
    "--weight-version": {"help": f"the version to report (default: {_WORKER.weight_version})"},
    "--sampling-defaults": {
        "choices": ("model", "openai"),
        "help": "whether a chat takes those of generation_config.json (default: model)",
    },
    "--skip-tokenizer-init": {
        "action": "store_true",
        "help": "load no tokenizer, and so refuse stop strings and min_new_tokens",
    },
    "--stream-interval": _number(int, 1)
    | {"help": f"tokens in a chunk, unless the request says (default: {_WORKER.stream_interval})"},
    "--complete-repeats": {
        "choices": ("last-chunk", "everything"),
        "help": "what ends a stream: as in SGLang's Python servicer (default), or its Rust one",
    },
    "--incremental-streaming-output": {
        "action": "store_true",
        "help": "an event of /generate holds only what is new, not everything so far",
    },
    "--stock-protocol": {
        "action": "store_true",
        "help": "neither announce nor read the RL extension, as a stock SGLang worker",
    },
    "--hide-throughput": {
        "action": "store_true",
        "help": "report a gen_throughput of 0, as an engine that does not measure it",
    },
    "--random-seed": _number(int, 0) | {"help": "for sampling, and for the rates of faults"},
    "--disaggregation-mode": {
        "choices": ("null", "prefill", "decode"),
        "help": "the worker's role in a pair (default: null, a single worker)",
    },
    "--disaggregation-bootstrap-port": _number(int, 0, 65535)
    | {"help": f"where prefill meets decode (default: {_WORKER.disaggregation_bootstrap_port})"},
    "--disaggregation-timeout": _number(float, 0)
    | {"help": f"seconds a leg waits for the other (default: {_WORKER.disaggregation_timeout:g})"},
}

SGLANG_FLAGS: dict[str, dict[str, Any]] = {
    "--engine-http-port": _number(int, 1, 65535)
    | {"help": "also serve SGLang's own HTTP API, through which a trainer updates the weights"},
}

SIMULATOR_FLAGS: dict[str, dict[str, Any]] = {
    "--prefill-tokens-per-second": _number(float, 0)
    | {"help": "for uncached tokens, one prompt at a time (default: 0, no limit)"},
    "--decode-step-seconds": _number(float, 0)
    | {"help": "a step gives each running request a token (default: 0, no limit)"},
    "--decode-seconds-per-request": _number(float, 0)
    | {"help": "what each running request adds to a step (default: 0)"},
    "--page-size": _number(int, 1)
    | {"help": f"tokens in a block of the prefix cache (default: {_SIMULATOR.page_size})"},
    "--max-total-tokens": _number(int, 1)
    | {"help": f"each rank's prefix cache (default: {_SIMULATOR.max_total_tokens})"},
    "--default-max-new-tokens": _number(int, 1)
    | {"help": f"for requests that set no limit (default: {_SIMULATOR.default_max_new_tokens})"},
    "--mean-reply-tokens": _number(int, 1)
    | {"help": "emit EOS after so many tokens on average (default: never)"},
    "--vocab-size": _number(int, 2, 2**24)
    | {"help": "simulate a model that has no files; its last id is EOS"},
    "--num-layers": _number(int, 1)
    | {"help": f"layers that route to experts (default: {_SIMULATOR.num_layers})"},
    "--num-experts": _number(int, 1, 2**16)
    | {"help": f"experts in a layer (default: {_SIMULATOR.num_experts})"},
    "--experts-per-token": _number(int, 1)
    | {"help": f"the top-k of the routing (default: {_SIMULATOR.experts_per_token})"},
    "--indexer-layers": _number(int, 1)
    | {"help": f"layers with an attention indexer (default: {_SIMULATOR.indexer_layers})"},
    "--indexer-topk": _number(int, 1)
    | {"help": f"positions that an indexer picks (default: {_SIMULATOR.indexer_topk})"},
    "--hidden-size": _number(int, 1)
    | {"help": f"numbers in a hidden state (default: {_SIMULATOR.hidden_size})"},
    "--decode-repeats-prompt-rows": {
        "action": "store_true",
        "help": "as a decode worker, return wrong rows for the prompt too, like older engines",
    },
    "--output-store-dir": {
        "metavar": "FOLDER",
        "help": "where the output store is, or `none` for a build without one "
        "(default: a temporary folder)",
    },
    "--dp-size": _number(int, 1, 4096)
    | {"help": "ranks, each with its own cache, prefill queue and batch (default: 1)"},
    "--load-balance-method": {
        "choices": ("round_robin", "follow_bootstrap_room"),
        "help": "for requests that name no rank (default: round_robin)",
    },
    "--is-embedding": {"action": "store_true", "help": "make embeddings, and generate nothing"},
    "--lora-paths": {
        "nargs": "+",
        "metavar": "NAME=PATH",
        "help": "LoRA adapters, each with an output of its own; no file is read",
    },
    "--kv-events": {"action": "store_true", "help": "serve SubscribeKvEvents"},
    "--fault": {
        "action": "append",
        "dest": "faults",
        "type": _fault,
        "metavar": "KIND[,FIELD=VALUE...]",
        "help": "refuse, fail, hang, truncate, exit, drop_output, short_rows, short_logprobs or "
        "drop_kv_batch, with after_tokens, rate, code, message, role and output, "
        "as in fail,after_tokens=5,rate=0.1; may be repeated",
    },
}
