"""Mistral's chat format, as mistral-common writes it from a `tekken.json`.

The library's validator is left out. It refuses much that agents send and that the format can show,
such as a dot in a tool's name or a call with no result.
"""

import json
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

from tokenway_pipeline.base.allowance import spend
from tokenway_pipeline.model.chat_template.habits import CALL_ID_LENGTH, Json
from tokenway_pipeline.model.tokenizer.overflow import TooManyTokensError, check_overflow
from tokenway_pipeline.model.tokenizer.tekken import EncodedText, open_tekken
from tokenway_pipeline.model.tokenizer.tiktoken_file import split_long_runs

_MARKERS = ("[TOOL_CALLS]", "[THINK]", "[/THINK]")
_FIRST_VERSION_WITH_ANY_ID = 13


class MistralRenderer:
    def __init__(self, path: Path) -> None:
        self._encoder = open_tekken(path)
        from mistral_common.protocol.instruct.normalize import get_normalizer
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        self._tokens = tokens = self._encoder.tokenizer
        self._request_type = ChatCompletionRequest
        self._normalizer = get_normalizer(tokens.version, tokens.model_settings_builder)
        self._needs_short_ids = int(tokens.version.value[1:]) < _FIRST_VERSION_WITH_ANY_ID
        self._has_effort = tokens.model_settings_builder is not None
        self.source = " ".join(filter(tokens.is_special, _MARKERS))
        self.variables = {"messages", "tools", *(["reasoning_effort"] if self._has_effort else [])}
        self.words = {"thinking"} if "[THINK]" in self.source else set()
        self.sought_texts: list[str] = []

    def render(self, values: Json, most_tokens: int | None = None) -> str:
        spend(len(repr(values)) / 2)  # The library tokenizes the whole history anew.
        messages, before = [], ""
        for message in values["messages"]:
            if message["role"] == "system" and before in ("assistant", "tool"):
                raise ValueError("a system message cannot follow a reply or a result")
            messages.append(self._message(message))
            before = message["role"]
        tools = [{"function": _function(tool["function"])} for tool in values["tools"] or ()]
        effort = values.get("reasoning_effort") if self._has_effort else None
        request: Any = self._request_type.model_validate(
            {"messages": messages, "tools": tools or None, "reasoning_effort": effort}
        )
        normalized = self._normalizer.from_chat_completion_request(request)
        encoder = self._encoder
        if most_tokens is not None:
            encoder = copy(encoder)
            encoder.tokenizer = _BoundedTokenizer(self._tokens, most_tokens)
        ids = encoder.encode_instruct(normalized).tokens
        return EncodedText.of(self._text(ids), ids)

    def cut(self, text: str, end: int) -> str:
        """`end` lies in the final message, between its last special token and the closing one."""
        assert isinstance(text, EncodedText)
        ids = text.ids.tolist()[:-1]
        while not self._tokens.is_special(ids[-1]):
            ids.pop()
        for stretch in split_long_runs(text[len(self._text(ids)) : end]):
            ids += self._tokens.encode(stretch, bos=False, eos=False)
        return EncodedText.of(text[:end], ids)

    def _text(self, ids: list[int]) -> str:
        from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy

        text: str = self._tokens.decode(ids, SpecialTokenPolicy.KEEP)
        return text

    def _message(self, message: Json) -> Json:
        """Only the keys that the library takes."""
        kept = {"role": message["role"], "content": message["content"]}
        if message["role"] == "tool":
            kept["tool_call_id"] = self._checked(message["tool_call_id"])
        if "tool_calls" in message:
            kept["tool_calls"] = [
                {"id": self._checked(call["id"]), "function": _call(**call["function"])}
                for call in message["tool_calls"]
            ]
        return kept

    def _checked(self, call_id: str) -> str:
        if self._needs_short_ids and len(call_id) != CALL_ID_LENGTH:
            raise ValueError(f"a call's id must have {CALL_ID_LENGTH} characters")
        return call_id


class _BoundedTokenizer:
    """Stands in for the library's, which is given a chat's texts one by one."""

    def __init__(self, inner: Any, most: int) -> None:
        self._inner, self._most, self._made = inner, most, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def encode(self, s: str, bos: bool, eos: bool) -> list[int]:
        if self._made > 2 * self._most:  # Up to here, the refusal gives the exact count.
            raise TooManyTokensError(self._made)
        check_overflow(s, self._most, partial(self._inner.encode, bos=False, eos=False))
        ids: list[int] = self._inner.encode(s, bos=bos, eos=eos)
        self._made += len(ids)
        return ids


def _function(function: Json) -> Json:
    return {
        "name": function["name"],
        "description": function.get("description", ""),
        "parameters": function.get("parameters", {}),
    }


def _call(name: str, arguments: object) -> Json:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"name": name, "arguments": text}
