"""Finds the samples in a reply that the worker wrote, whichever route it is from."""

from dataclasses import dataclass
from typing import Any

import msgspec

from tokenway_pipeline.errors import WorkerError

# Stands for the `sglext` of an OpenAI reply, which the engine leaves out when it has no rows.
SGLEXT_INDEX = -1


@dataclass(frozen=True, slots=True)
class Part:
    """One sample's share of a reply or an event. Its dicts are the document's own."""

    index: int
    body: dict[str, Any]  # a GenerateResponse, or a choice
    meta: dict[str, Any]  # where its tensors are
    prompt_tokens: int | None
    completion_tokens: int | None

    @property
    def finish(self) -> Any:
        finish = self.body.get("finish_reason") or self.meta.get("finish_reason")
        return finish if isinstance(finish, dict) else {"type": finish}


def parse(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise WorkerError(502, f"the worker's reply is not valid JSON: {error}") from None


def parts_of(document: Any) -> list[Part]:
    if isinstance(document, list):
        return [_part(item, i) for i, item in enumerate(document) if isinstance(item, dict)]
    if not isinstance(document, dict):
        return []
    if not isinstance(choices := document.get("choices"), list):
        return [_part(document, 0)] if "meta_info" in document else []
    parts = [_part(choice, i) for i, choice in enumerate(choices) if isinstance(choice, dict)]
    if isinstance(sglext := document.get("sglext"), dict):
        # It belongs to the first choice. Only with one choice does the usage give its counts.
        usage = _object(document, "usage") if len(choices) <= 1 else {}
        counts = (_count(usage, "prompt_tokens"), _count(usage, "completion_tokens"))
        ending = {"finish_reason": parts[0].finish} if parts else {}
        parts.append(Part(SGLEXT_INDEX, ending, sglext, *counts))
    return parts


def failure_in(document: Any) -> WorkerError | None:
    """A reply with status 200 can hold an error, or an abort that stands for one."""
    if isinstance(document, dict) and (error := document.get("error")):
        details = error if isinstance(error, dict) else {"message": error}
        return _failure(details.get("code"), details) or _failure(502, details)
    finishes = (part.finish for part in parts_of(document))
    return next(filter(None, (_failure(f.get("status_code"), f) for f in finishes)), None)


def _failure(status: object, details: dict[str, Any]) -> WorkerError | None:
    if isinstance(status, int) and 400 <= status <= 599:
        return WorkerError(status, str(details.get("message") or "the worker gave no reason"))
    return None


def _part(body: dict[str, Any], position: int) -> Part:
    meta, index = _object(body, "meta_info"), _count(body, "index")
    counts = (_count(meta, "prompt_tokens"), _count(meta, "completion_tokens"))
    return Part(position if index is None else index, body, meta, *counts)


def _object(parent: dict[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def _count(parent: dict[str, Any], key: str) -> int | None:
    value = parent.get(key)
    return value if isinstance(value, int) else None
