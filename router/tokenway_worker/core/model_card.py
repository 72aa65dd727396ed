"""The facts about a model that a worker reports, and checks requests against."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenway.fleet.hub import locate
from tokenway_pipeline.model.files import read_config, read_eos_ids, read_json
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_worker.errors import StartupError
from tokenway_worker.settings import WorkerSettings

DEFAULT_CONTEXT_LENGTH = 32_768
# SGLang keeps one place for the first output token, and a margin of five.
RESERVED_FOR_OUTPUT = 6
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True, slots=True)
class ModelCard:
    vocab_size: int
    context_length: int
    eos_ids: tuple[int, ...]
    config: dict[str, Any] = field(default_factory=dict)
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    """The model's, for a chat."""
    preferred_sampling: dict[str, Any] = field(default_factory=dict)
    """SGLang's --preferred-sampling-params, for `/generate`."""
    tokenizer_folder: Path | None = None
    tokenizer: Tokenizer | None = None
    is_generation: bool = True
    loras: dict[str, str] = field(default_factory=dict)
    """Each adapter's path, by its name."""

    @property
    def max_prompt_length(self) -> int:
        return self.context_length - RESERVED_FOR_OUTPUT


def read_model_card(folder: Path, settings: WorkerSettings) -> ModelCard:
    config = read_config(folder)
    generation = read_json(folder / "generation_config.json")
    tokenizer_folder = locate(settings.tokenizer_path) if settings.tokenizer_path else folder
    tokenizer = None if settings.skip_tokenizer_init else Tokenizer.load(tokenizer_folder)

    vocab_size = config.get("vocab_size") or (tokenizer.size if tokenizer else None)
    if not vocab_size:
        raise StartupError(f"{folder / 'config.json'} is missing, or gives no vocab_size")
    eos_ids = read_eos_ids(folder)
    if tokenizer:
        eos_ids.update(tokenizer.eos_ids)
    trained_length = config.get("max_position_embeddings", DEFAULT_CONTEXT_LENGTH)
    return ModelCard(
        vocab_size=vocab_size,
        context_length=settings.context_length or trained_length,
        eos_ids=tuple(sorted(eos_ids)),
        config=config,
        sampling_defaults={
            name: generation[name]
            for name in _SAMPLING_DEFAULTS
            if generation.get(name) is not None and settings.sampling_defaults == "model"
        },
        tokenizer_folder=tokenizer_folder,
        tokenizer=tokenizer,
    )
