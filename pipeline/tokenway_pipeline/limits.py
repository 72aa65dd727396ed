"""Bounds on one request. Each lies above real use; docs/api.md lists them."""

MAX_N = 1024
MAX_SAMPLES = 8192  # prompts in a batch, times n
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_TOP_LOGPROBS = 128  # on the OpenAI routes; /generate is bounded by the vocabulary
MAX_INT32 = 2**31 - 1
