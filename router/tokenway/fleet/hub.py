"""Finds a model's files: in a local folder, in the hub's cache, or on the hub."""

from pathlib import Path

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

VOCABULARY_FILES = ["tokenizer.json", "tekken.json", "tiktoken.model", "*.tiktoken"]
TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    "tokenization_*.py",  # Read for a tiktoken file's pattern, and never run.
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "config.json",
    "generation_config.json",
]
_WEIGHT_FILES = ["*.safetensors", "model.safetensors.index.json"]


class ModelNotFoundError(Exception):
    """The name is neither a usable local path nor a model that the hub gave us."""


def locate(name: str, *, weights: bool = False) -> Path:
    """The folder with `name`'s tokenizer, and with its weights if asked. Downloads what it must."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file() and any(map(path.match, VOCABULARY_FILES)):
        return path.parent
    if path.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise ModelNotFoundError(f"{name!r} is not a folder on this host")
    return _from_hub(name, weights)


def has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES)


def _from_hub(name: str, weights: bool) -> Path:
    # Imported late: a router with a local tokenizer starts faster and smaller without it.
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        for file in ("tokenizer_config.json", "tekken.json"):
            cached = try_to_load_from_cache(name, file)
            if isinstance(cached, str) and _is_complete(Path(cached).parent, weights):
                return Path(cached).parent
        patterns = TOKENIZER_FILES + (_WEIGHT_FILES if weights else [])
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The hub client raises from several unrelated families.
        reason = str(error).strip().partition("\n")[0]
        raise ModelNotFoundError(
            f"{name!r} is not a folder on this host, and the hub did not give it: {reason}"
        ) from error


def _is_complete(folder: Path, weights: bool) -> bool:
    """Whether a cached snapshot can be used without asking the hub, which may be out of reach."""
    needed = ["config.json", "model.safetensors"] if weights else []
    return has_vocabulary(folder) and all((folder / file).exists() for file in needed)
