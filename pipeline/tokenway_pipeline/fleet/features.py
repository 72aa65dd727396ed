"""Abilities that only some workers have."""

from enum import Enum

_EXTENDED = "an http:// SGLang worker, or a grpc:// worker that announces Tokenway's {} extension"


class Feature(Enum):
    """The value says which workers have it, for the error that a client gets without one."""

    CONSTRAINT = "a worker that has a tokenizer (not started with --skip-tokenizer-init)"
    MIN_TOKENS = "a worker with a tokenizer (not started with --skip-tokenizer-init)"
    XGRAMMAR = "a worker with a tokenizer, whose grammar backend is xgrammar or llguidance"
    LLGUIDANCE = "a worker with a tokenizer, whose grammar backend is llguidance"
    DEFERRED_GRAMMAR = "a worker that holds a grammar back until the reasoning ends"
    ENGINE_HTTP = "an http:// worker"
    OPENAI_HTTP = "an http:// worker with OpenAI's API, and none of SGLang's own"
    SGLANG = "an SGLang worker"
    SGLANG_HTTP = "an http:// SGLang worker"
    VLLM_HTTP = "an http:// vLLM worker"
    SGLANG_OR_VLLM_HTTP = "an http:// SGLang or vLLM worker"
    SEED = "a grpc:// vLLM worker, " + _EXTENDED.format("seed")
    ROUTED_EXPERTS = _EXTENDED.format("routed-experts")
    INDEXER_TOPK = _EXTENDED.format("indexer top-k")
    SAMPLING_MASK = _EXTENDED.format("sampling-mask")
    HIDDEN_STATES = _EXTENDED.format("hidden-states")
    OUTPUT_STORE = "a single worker, not a pair: " + _EXTENDED.format("output-store")
    IMAGES = (
        "a vision model on an http:// worker, on vLLM with --mm-processor, on SGLang 1.0's "
        "--grpc-port, or under `tokenway worker --engine sglang`"
    )
    CACHE_KEYS = "an http:// worker, SGLang 1.0's --grpc-port, or a `tokenway worker`"
    PRIORITY = (
        "SGLang with --enable-priority-scheduling, over http://, on its --grpc-port "
        "or under `tokenway worker`"
    )
    PENALIZES_PROMPT = "a grpc:// vLLM worker, whose repetition penalty covers the prompt"
    LORA_PATH = "an SGLang worker, which looks up an adapter's name itself"
    SINGLE_HTTP = "a single http:// worker, not a pair"


# What a worker has only for a body that is relayed to it, and never for a sample.
RELAY_FEATURES = frozenset(
    {Feature.ENGINE_HTTP, Feature.OPENAI_HTTP, Feature.SINGLE_HTTP}
    | {Feature.SGLANG_HTTP, Feature.VLLM_HTTP, Feature.SGLANG_OR_VLLM_HTTP}
)
# What no prefill/decode pair can do, whatever its workers announce.
SINGLE_WORKER_FEATURES = frozenset({Feature.OUTPUT_STORE, Feature.SINGLE_HTTP})
