"""Reads a Llama-style checkpoint, and refuses one that the forward pass would get wrong."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from tokenway_pipeline.model.files import read_json
from tokenway_worker.errors import StartupError

Floats = NDArray[np.float32]

_MODEL_TYPES = ("llama", "mistral", "qwen2")
_FLOAT_TYPES = {"F32": "<f4", "F16": "<f2"}


@dataclass(frozen=True, slots=True)
class Architecture:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope_theta: float
    tied_head: bool


def read_architecture(config: dict[str, Any]) -> Architecture:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    uses_window = config.get("use_sliding_window", config.get("model_type") == "mistral")
    quantization = config.get("quantization_config")
    supported: list[tuple[str, object, tuple[object, ...]]] = [
        ("model_type", config.get("model_type"), _MODEL_TYPES),
        ("hidden_act", config.get("hidden_act", "silu"), ("silu",)),
        ("rope_scaling", rope.get("rope_type", rope.get("type", "default")), ("default",)),
        ("sliding_window", config.get("sliding_window") if uses_window else None, (None,)),
        ("quantization_config", quantization and quantization.get("quant_method", "?"), (None,)),
    ]
    for name, value, allowed in supported:
        if value not in allowed:
            raise StartupError(f"the embedded model does not implement {name} {value!r}")
    try:
        heads = config["num_attention_heads"]
        return Architecture(
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim") or config["hidden_size"] // heads,
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            rope_theta=rope.get("rope_theta") or config.get("rope_theta", 10_000.0),
            tied_head=config.get("tie_word_embeddings", False),
        )
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}") from None


def read_weights(folder: Path) -> dict[str, Floats]:
    """Every tensor as float32, the narrowest type that NumPy multiplies quickly."""
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
    weights = {}
    for file in sorted(set(shards.values())) or ["model.safetensors"]:
        try:
            tensors = safetensors.deserialize((folder / file).read_bytes())  # type: ignore[no-untyped-call]
        except (OSError, safetensors.SafetensorError) as error:
            raise StartupError(f"cannot read the weights in {folder / file}: {error}") from error
        while tensors:  # Emptied on the way, so that both forms are never in memory in full.
            name, tensor = tensors.pop()
            weights[name] = _widen(name, tensor["dtype"], tensor["data"]).reshape(tensor["shape"])
    return weights


def _widen(name: str, dtype: str, data: bytes) -> Floats:
    if dtype == "BF16":  # NumPy lacks this type, which is the upper half of a float32.
        bits = np.frombuffer(data, "<u2").astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    if dtype not in _FLOAT_TYPES:
        raise StartupError(f"the embedded model does not implement {dtype}, the type of {name}")
    return np.frombuffer(data, _FLOAT_TYPES[dtype]).astype(np.float32, copy=False)
