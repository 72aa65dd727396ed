"""Ids for tool calls, in the form that a family's template needs back in the next turn."""

import random
import string
from collections.abc import Callable

CallIdMaker = Callable[[str, int], str]

_MISTRAL_LENGTH = 9
# A trainer in the same process may seed the shared generator, which would repeat ids.
_random = random.SystemRandom()


def openai_call_id(name: str, earlier_calls: int) -> str:
    return f"call_{_random.getrandbits(96):024x}"


def mistral_call_id(name: str, earlier_calls: int) -> str:
    return "".join(_random.choices(string.ascii_letters + string.digits, k=_MISTRAL_LENGTH))


def kimi_call_id(name: str, earlier_calls: int) -> str:
    return f"functions.{name}:{earlier_calls}"


def is_mistral_call_id(text: str) -> bool:
    return len(text) == _MISTRAL_LENGTH and text.isascii() and text.isalnum()
