"""Bounds on one request. Each lies above real use; docs/reliability.md lists them."""

MAX_N = 1024
MAX_SAMPLES = 8192  # prompts in a batch, times n
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_TOP_LOGPROBS = 128  # in OpenAI's APIs; SGLang's own is bounded by the vocabulary
MAX_NESTING = 128
MAX_JSON_VALUES = 4_000_000  # in a body that the router itself must read
MAX_CHARS_PER_TOKEN = 64  # a text longer than this for each token of the context is not tokenized
MAX_CUSTOM_VALUES = 20_000  # in custom_params, which a gRPC request holds one by one
MAX_INT32 = 2**31 - 1
