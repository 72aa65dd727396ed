"""The special tokens of Harmony, gpt-oss's format, where a reply is a series of messages."""

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
STOP_TOKENS = ("<|call|>", "<|return|>")
ENDINGS = (END, *STOP_TOKENS)
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, *ENDINGS)

REASONING_CHANNEL = "analysis"
TOOL_NAMESPACE = "functions."
