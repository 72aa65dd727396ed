"""Finds the ids of an SGLang worker's LoRA adapters.

A request's `lora_id` goes straight to the scheduler, which knows adapters by id and not by name.
"""

import re
from collections.abc import Iterable
from uuid import NAMESPACE_URL, uuid5

# How the servicer writes an entry of --lora-paths that the engine has already parsed.
_PARSED = re.compile(r"LoRARef\(lora_id=(\w+), lora_name=(.*?), lora_path=")


def launch_id(name: str, path: str) -> str:
    """The id that SGLang gives an adapter of --lora-paths."""
    return uuid5(NAMESPACE_URL, f"{name}\0{path}").hex


def name_and_path(entry: str) -> tuple[str, str]:
    """An entry of --lora-paths is `name=path`, or a path that is also the name."""
    name, has_name, path = entry.partition("=")
    return name, path if has_name else name


def launched_loras(lora_paths: object) -> dict[str, str]:
    """The ids by name, from each form in which a server reports its --lora-paths."""
    entries: Iterable[object] = lora_paths if isinstance(lora_paths, list) else ()
    ids = {}
    for entry in entries:
        match entry:
            case {"lora_name": str(name), "lora_id": str(given)}:
                ids[name] = given
            case {"lora_name": str(name), "lora_path": str(path)}:
                ids[name] = launch_id(name, path)
            case str() if parsed := _PARSED.match(entry):
                ids[parsed[2]] = parsed[1]
            case str():
                name, path = name_and_path(entry)
                ids[name] = launch_id(name, path)
    return ids
