"""Reads the small JSON files that lie beside a tokenizer."""

import json
from pathlib import Path
from typing import Any

_SPECIAL_TOKEN_NAMES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class ModelFileError(Exception):
    """A file of the model is missing or cannot be understood."""


class MissingExtraError(ModelFileError):
    def __init__(self, path: Path, extra: str) -> None:
        super().__init__(f"{path} needs the {extra} extra: pip install '.[{extra}]'")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelFileError(f"cannot read {path}: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one where the file does not exist."""
    if not path.exists():
        return {}
    try:
        # The standard parser, since configs written by Python can hold `Infinity`.
        content = json.loads(read_text(path))
    except ValueError as error:
        raise ModelFileError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelFileError(f"{path} does not hold a JSON object")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    """config.json, with a multimodal model's text settings at the top level."""
    config = read_json(folder / "config.json")
    return config | (config.get("text_config") or {})


def read_special_tokens(folder: Path) -> dict[str, str]:
    """The named special tokens, such as `eos_token`, as chat templates see them."""
    config = read_json(folder / "tokenizer_config.json")
    fallback = read_json(folder / "special_tokens_map.json")
    named = {
        f"{name}_token": config.get(f"{name}_token") or fallback.get(f"{name}_token")
        for name in _SPECIAL_TOKEN_NAMES
    }
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in named.items()
        if token
    }


def read_added_tokens(folder: Path) -> dict[int, dict[str, Any]]:
    """Those that tokenizer_config.json lists, in the order of their ids."""
    path = folder / "tokenizer_config.json"
    listed = read_json(path).get("added_tokens_decoder") or {}
    try:
        return {int(token_id): dict(listed[token_id]) for token_id in sorted(listed, key=int)}
    except (TypeError, ValueError):
        raise ModelFileError(f"{path}: `added_tokens_decoder` must map ids to tokens") from None


def read_eos_ids(folder: Path) -> set[int]:
    ids: set[int] = set()
    for config in (read_config(folder), read_json(folder / "generation_config.json")):
        eos = config.get("eos_token_id")
        ids.update(i for i in (eos if isinstance(eos, list) else [eos]) if isinstance(i, int))
    return ids
