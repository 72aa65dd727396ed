"""Reads a worker's answer to `GET /v1/models`."""

from collections.abc import Mapping
from typing import Any


def listed_loras(answer: Mapping[str, Any]) -> dict[str, str]:
    """SGLang and vLLM list an adapter as a model with a parent. Requests call it by that name."""
    cards = answer.get("data")
    return {
        card["id"]: card["id"]
        for card in (cards if isinstance(cards, list) else ())
        if isinstance(card, dict) and isinstance(card.get("id"), str) and card.get("parent")
    }
