"""The files in which a chat template can be kept."""

from dataclasses import dataclass
from pathlib import Path

from tokenway_pipeline.model.files import ModelFileError, read_config, read_json, read_text

# For models that ship none: each template's name, and the `model_type` that it serves.
BUILT_IN = {"deepseek-v3.2": "deepseek_v32", "deepseek-v4": "deepseek_v4"}


@dataclass(frozen=True, slots=True)
class Sources:
    default: str
    tool_use: str | None = None


def find_sources(folder: Path) -> Sources | None:
    """Templates in files of their own outrank those inside JSON, as in transformers."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (path := folder / "chat_template.jinja").is_file():
        files["default"] = path
    named = {name: read_text(path) for name, path in files.items()}
    for name in ("tokenizer_config.json", "chat_template.json"):
        if "default" not in named:
            named = _named_in_json(folder / name) | named
    return _choose(named)


def find_built_in(folder: Path) -> Sources | None:
    model_type = read_config(folder).get("model_type")
    return next((_built_in(name) for name in BUILT_IN if BUILT_IN[name] == model_type), None)


def _built_in(name: str) -> Sources:
    return Sources(read_text(Path(__file__).with_name("built_in") / f"{name}.jinja"))


def read_sources(path: Path) -> Sources:
    """A Jinja file, a JSON file with a `chat_template` key, or a built-in template's name."""
    if str(path) in BUILT_IN and not path.is_file():
        return _built_in(str(path))
    if path.suffix != ".json" or not path.is_file():
        return Sources(read_text(path))
    if sources := _choose(_named_in_json(path)):
        return sources
    raise ModelFileError(f"{path} has no `chat_template`, or none named default or tool_use")


def _named_in_json(path: Path) -> dict[str, str]:
    match read_json(path).get("chat_template"):
        case None:
            return {}
        case str(source):
            return {"default": source}
        case dict(named):
            pairs = list(named.items())
        case list(entries) if all(isinstance(entry, dict) for entry in entries):
            pairs = [(entry.get("name"), entry.get("template")) for entry in entries]
        case _:
            pairs = [(None, None)]
    if not all(isinstance(text, str) for pair in pairs for text in pair):
        raise ModelFileError(f"{path}: `chat_template` must be a string, or named templates")
    return dict(pairs)


def _choose(named: dict[str, str]) -> Sources | None:
    default = named.get("default") or named.get("tool_use")
    return Sources(default, named.get("tool_use")) if default else None
