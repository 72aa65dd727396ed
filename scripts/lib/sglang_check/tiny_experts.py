"""Writes a mixture-of-experts checkpoint with random weights, small enough for any CPU."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tokenway.fleet.hub import DEFAULT_MODEL, locate

_LAYERS, _EXPERTS, _EXPERTS_PER_TOKEN, _WIDTH = 3, 8, 2, 64
ROW_BYTES = 4 * _LAYERS * _EXPERTS_PER_TOKEN  # of `routed_experts`


def write_tiny_experts(folder: Path, seed: int = 0) -> Path:
    """A Mixtral, with the default model's tokenizer."""
    donor = locate(DEFAULT_MODEL)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(donor / name, folder)
    config = json.loads((donor / "config.json").read_text())
    config = {name: config[name] for name in ("vocab_size", "bos_token_id", "eos_token_id")} | {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "num_local_experts": _EXPERTS,
        "num_experts_per_tok": _EXPERTS_PER_TOKEN,
        "max_position_embeddings": 2048,
    }
    (folder / "config.json").write_text(json.dumps(config))

    rows = {"model.embed_tokens": config["vocab_size"], "lm_head": config["vocab_size"]}
    norms = ["model.norm"]
    for layer in (f"model.layers.{number}" for number in range(_LAYERS)):
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        rows |= {f"{layer}.self_attn.{part}_proj": _WIDTH for part in "qkvo"}
        rows[f"{layer}.block_sparse_moe.gate"] = _EXPERTS
        for expert in range(_EXPERTS):
            rows |= {f"{layer}.block_sparse_moe.experts.{expert}.w{n}": _WIDTH for n in (1, 2, 3)}
    random = np.random.default_rng(seed)
    weights = {name: random.normal(0, 0.2, (count, _WIDTH)) for name, count in rows.items()}
    weights |= {name: np.ones(_WIDTH) for name in norms}
    tensors = {f"{name}.weight": values.astype(np.float32) for name, values in weights.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
