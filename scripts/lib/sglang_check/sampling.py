"""Requests that leave sampling settings out, and the defaults that an engine can fill in."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lib.sglang_check.cases import CHAT, COMPLETIONS, MESSAGES, MODEL_NAME, PROMPT, Case

_MODEL_DEFAULTS = {"top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}
_PREFERRED = {"temperature": 0.6, "top_p": 0.7}
_GIVEN = {
    "": {},
    "_temperature": {"temperature": 1},
    "_neutral": {"top_p": 1, "top_k": -1, "repetition_penalty": 1},
    "_own": {"temperature": 0.5, "top_k": 5, "min_p": 0.1, "presence_penalty": 0.5},
}


class Defaults(NamedTuple):
    flags: tuple[str, ...]
    top_p: dict[str, float]
    """What the engine must give these cases, or else the flags had no effect."""


def _top_p(generate: float, chat: float) -> dict[str, float]:
    return {"sampling/generate": generate, "sampling/completions": 1, "sampling/chat": chat}


DEFAULTS = {
    "model": Defaults((), _top_p(1, 0.8)),
    "openai": Defaults(("--sampling-defaults=openai",), _top_p(1, 1)),
    "preferred": Defaults(
        (f"--preferred-sampling-params={json.dumps(_PREFERRED)}",), _top_p(0.7, 0.8)
    ),
}


def with_model_defaults(model: Path, folder: Path) -> Path:
    """The same model, but that its generation_config.json has sampling settings."""
    files = {path.name: path.resolve() for path in model.iterdir() if path.is_file()}
    original = files.pop("generation_config.json", None)
    folder.mkdir()
    for name, path in files.items():
        (folder / name).symlink_to(path)
    config = json.loads(original.read_text()) if original else {}
    config |= {"do_sample": True, **_MODEL_DEFAULTS}
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


def sampling_cases() -> Iterator[Case]:
    named = {"model": MODEL_NAME}
    for suffix, given in _GIVEN.items():
        generate = {"text": PROMPT, "sampling_params": {"max_new_tokens": 1, **given}}
        completion = named | {"prompt": PROMPT, "max_tokens": 1} | given
        chat = named | {"messages": MESSAGES, "max_tokens": 1} | given
        for route, path, body, method in (
            ("generate", "/generate", generate, "Generate"),
            ("completions", COMPLETIONS, completion, None),
            ("chat", CHAT, chat, "Chat"),
        ):
            name = f"sampling/{route}{suffix}"
            yield Case(name, path, body, is_sampled=True)
            yield Case(f"{name} streamed", path, body | {"stream": True}, is_sampled=True)
            if method:
                yield Case(f"{name}_over_grpc", path, body, is_sampled=True, door_method=method)
    for route, body in (
        ("responses", {"input": PROMPT, "max_output_tokens": 16}),
        ("messages", {"messages": MESSAGES, "max_tokens": 1}),
    ):
        yield Case(
            f"sampling/{route}", f"/v1/{route}", named | body, is_sampled=True, is_only_relayed=True
        )
