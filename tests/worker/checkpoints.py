"""Tiny checkpoints with random weights, and a slow, plain forward pass to compare with."""

import json
import struct

import numpy as np

from tests.support.tiny_model import write_tiny_model

WIDTH, HEADS, HEAD_SIZE, LAYERS, THETA, EPSILON = 24, 4, 8, 2, 500.0, 1e-5


def write_checkpoint(folder, *, dtype="F32", shards=1, kv_heads=2, tied=True, bias=False, **config):
    """Writes a whole model into `folder`, and returns its weights."""
    write_tiny_model(folder)
    config = {
        **json.loads((folder / "config.json").read_text()),
        "model_type": "llama",
        "hidden_size": WIDTH,
        "head_dim": HEAD_SIZE,
        "num_attention_heads": HEADS,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": LAYERS,
        "rope_theta": THETA,
        "rms_norm_eps": EPSILON,
        "tie_word_embeddings": tied,
        **config,
    }
    (folder / "config.json").write_text(json.dumps(config))

    random = np.random.default_rng(0)
    # Multiples of 1/128 below 1 are exact in all three types.
    weights = {
        name: random.integers(64, 128, shape) / 128
        if "norm" in name
        else random.integers(-48, 49, shape) / 128
        for name, shape in _shapes(config["vocab_size"], kv_heads, tied, bias).items()
    }
    files = ["model.safetensors"] if shards == 1 else [f"{i}.safetensors" for i in range(shards)]
    file_of = {name: files[i % shards] for i, name in enumerate(weights)}
    for file in files:
        _save(folder / file, {n: w for n, w in weights.items() if file_of[n] == file}, dtype)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    return weights


def reference_logits(weights, tokens):
    """A row for each position, in float64, one head and one position at a time."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + EPSILON) * weights[f"{name}.weight"]

    def heads(name, x):
        return linear(name, x).reshape(len(tokens), -1, HEAD_SIZE)

    def rotated(x):
        half = HEAD_SIZE // 2
        angles = np.outer(range(len(tokens)), THETA ** -(np.arange(half) / half))
        return (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)[:, None]

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{i}" for i in range(LAYERS)):
        h = norm(f"{layer}.input_layernorm", x)
        q, k, v = (heads(f"{layer}.self_attn.{part}_proj", h) for part in "qkv")
        q, k, mixed = rotated(q), rotated(k), np.zeros(q.shape)
        for at, head in np.ndindex(len(tokens), HEADS):
            shared = head * k.shape[1] // HEADS
            scores = (k[: at + 1, shared].conj() @ q[at, head]).real / HEAD_SIZE**0.5
            mixed[at, head] = np.exp(log_softmax(scores)) @ v[: at + 1, shared]
        x = x + linear(f"{layer}.self_attn.o_proj", mixed.reshape(len(tokens), -1))
        h = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = linear(f"{layer}.mlp.gate_proj", h), linear(f"{layer}.mlp.up_proj", h)
        x = x + linear(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    head = "lm_head" if "lm_head.weight" in weights else "model.embed_tokens"
    return linear(head, norm("model.norm", x))


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def _shapes(vocab_size, kv_heads, tied, bias):
    shapes = {"model.embed_tokens.weight": (vocab_size, WIDTH), "model.norm.weight": WIDTH}
    if not tied:
        shapes["lm_head.weight"] = vocab_size, WIDTH
    for layer in (f"model.layers.{i}" for i in range(LAYERS)):
        for part, count in ("q", HEADS), ("k", kv_heads), ("v", kv_heads):
            shapes[f"{layer}.self_attn.{part}_proj.weight"] = count * HEAD_SIZE, WIDTH
            if bias:
                shapes[f"{layer}.self_attn.{part}_proj.bias"] = count * HEAD_SIZE
        shapes |= {
            f"{layer}.self_attn.o_proj.weight": (WIDTH, HEADS * HEAD_SIZE),
            f"{layer}.mlp.gate_proj.weight": (40, WIDTH),
            f"{layer}.mlp.up_proj.weight": (40, WIDTH),
            f"{layer}.mlp.down_proj.weight": (WIDTH, 40),
            f"{layer}.input_layernorm.weight": WIDTH,
            f"{layer}.post_attention_layernorm.weight": WIDTH,
        }
    return shapes


def _save(file, weights, dtype):
    """By hand, since the safetensors library writes bfloat16 only from torch and its like."""
    header, data = {}, b""
    for name, weight in weights.items():
        if dtype == "BF16":
            raw = weight.astype("<f4").view("<u2")[..., 1::2].tobytes()
        else:
            raw = weight.astype({"F16": "<f2", "F32": "<f4", "I8": "i1"}[dtype]).tobytes()
        span = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": dtype, "shape": weight.shape, "data_offsets": span}
        data += raw
    encoded = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)
