"""The soak's one kind of request. Every prompt is new, so that a cache with no bound would show."""

import msgspec
from benchmark.prompts import Prompts
from benchmark.servers import MODEL_NAME

CHAT_PATH = "/v1/chat/completions"


def chat_body(prompts: Prompts, **fields: object) -> bytes:
    messages = [{"role": "user", "content": prompts.text(200)}]
    return msgspec.json.encode({"model": MODEL_NAME, "messages": messages, **fields})
