"""Where Miles is, and a model folder that it and the router both take for Qwen3's."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from lib.harness.processes import BenchmarkError

_MARKERS = ("think", "tool_call", "tool_response")
_TEMPLATE = "miles/utils/chat_template_utils/templates/qwen3_fixed.jinja"


@dataclass(frozen=True, slots=True)
class Miles:
    checkout: Path
    environment: Path

    def __post_init__(self) -> None:
        for file in self.template, self.environment / "bin" / "python":
            if not file.is_file():
                raise BenchmarkError(f"there is no {file}")

    @property
    def template(self) -> Path:
        """Its patched copy of Qwen3's."""
        return self.checkout / _TEMPLATE

    def command(self, *words: object) -> list[object]:
        """Runs inside.py. Its environment has the bytecode of its large packages."""
        paths = os.pathsep.join(filter(None, [str(self.checkout), os.environ.get("PYTHONPATH")]))
        return [
            *("env", "-u", "PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE=1"),
            *("HF_HUB_OFFLINE=1", f"PYTHONPATH={paths}"),
            *(self.environment / "bin" / "python", "-P", Path(__file__).with_name("inside.py")),
            *words,
        ]


def write_model(folder: Path, base: Path, template: Path) -> Path:
    """The tokenizer of `base`, which must be a ChatML model, gets Qwen3's tags if it lacks them."""
    folder.mkdir()
    shutil.copy(base / "generation_config.json", folder)
    tokenizer = json.loads((base / "tokenizer.json").read_text())
    config = json.loads((base / "config.json").read_text())
    added = tokenizer["added_tokens"]
    ids = {*tokenizer["model"]["vocab"].values(), *(token["id"] for token in added)}
    known = {token["content"] for token in added}
    tags = [tag for name in _MARKERS for tag in (f"<{name}>", f"</{name}>") if tag not in known]
    for id_, tag in enumerate(tags, max(ids) + 1):
        added.append(added[0] | {"id": id_, "content": tag, "special": False})
    config["vocab_size"] = max(config["vocab_size"], added[-1]["id"] + 1)
    settings = json.loads((base / "tokenizer_config.json").read_text())
    settings |= {"chat_template": template.read_text(), "model_max_length": 10**9}
    settings["added_tokens_decoder"] = {
        token["id"]: {key: value for key, value in token.items() if key != "id"} for token in added
    }
    files = {"tokenizer": tokenizer, "tokenizer_config": settings, "config": config}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
