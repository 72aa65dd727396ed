"""The forward pass and its KV cache. Weights keep the names that transformers gives them."""

import numpy as np

from tokenway_worker.engines.embedded.checkpoint import Architecture, Floats

_GROWTH_TOKENS = 256


class KvCache:
    def __init__(self, model: Architecture) -> None:
        self.length = 0
        self._data: Floats = np.empty(
            (model.layers, 2, model.kv_heads, 0, model.head_size), np.float32
        )

    def grow(self, tokens: int) -> Floats:
        """Adds unfilled places. The view is [layer, key or value, head, position, channel]."""
        old, old_length = self._data, self.length
        self.length += tokens
        if self.length > old.shape[3]:
            shape = (*old.shape[:3], self.length + _GROWTH_TOKENS, old.shape[4])
            self._data = np.empty(shape, np.float32)
            self._data[..., :old_length, :] = old[..., :old_length, :]
        return self._data[..., : self.length, :]

    def to_bytes(self) -> bytes:
        return self._data[..., : self.length, :].tobytes()

    def fill_from_bytes(self, data: bytes, tokens: int) -> None:
        """Raises ValueError unless `data` is `tokens` positions of a cache of this shape."""
        view = self.grow(tokens)
        view[:] = np.frombuffer(data, np.float32).reshape(view.shape)


class Llama:
    def __init__(self, architecture: Architecture, weights: dict[str, Floats]) -> None:
        self.architecture = architecture
        self._weights = weights
        channels = np.arange(0, architecture.head_size, 2, dtype=np.float32)
        self._frequencies = 1 / architecture.rope_theta ** (channels / architecture.head_size)

    def forward(self, tokens: list[int], cache: KvCache) -> Floats:
        """Appends the tokens to the cache, and returns a hidden state for each."""
        positions = np.arange(cache.length, cache.length + len(tokens), dtype=np.float32)
        angles = positions[:, None] * self._frequencies
        rotation = np.cos(angles), np.sin(angles)
        x = self._weights["model.embed_tokens.weight"][tokens]
        for index, layer_cache in enumerate(cache.grow(len(tokens))):
            layer = f"model.layers.{index}"
            normed = self._norm(f"{layer}.input_layernorm", x)
            x = x + self._attention(f"{layer}.self_attn", normed, layer_cache, rotation)
            x = x + self._mlp(f"{layer}.mlp", self._norm(f"{layer}.post_attention_layernorm", x))
        return self._norm("model.norm", x)

    def logits(self, hidden: Floats) -> Floats:
        head = "model.embed_tokens" if self.architecture.tied_head else "lm_head"
        return self._linear(head, hidden)

    def _attention(
        self, name: str, x: Floats, layer_cache: Floats, rotation: tuple[Floats, Floats]
    ) -> Floats:
        model, count = self.architecture, len(x)

        def by_head(projection: str) -> Floats:
            projected = self._linear(f"{name}.{projection}", x)
            return projected.reshape(count, -1, model.head_size).swapaxes(0, 1)

        keys, values = layer_cache
        keys[:, -count:] = _rotate(by_head("k_proj"), *rotation)
        values[:, -count:] = by_head("v_proj")
        queries = _rotate(by_head("q_proj"), *rotation) * np.float32(model.head_size**-0.5)

        # Neighbouring query heads share one head of keys and values.
        grouped = queries.reshape(model.kv_heads, -1, count, model.head_size)
        scores = grouped @ keys.swapaxes(1, 2)[:, None]
        if count > 1:
            scores[..., -count:] += np.triu(np.full((count, count), -np.inf, np.float32), k=1)
        scores -= scores.max(axis=-1, keepdims=True)
        np.exp(scores, out=scores)
        mixed = scores @ values[:, None] / scores.sum(axis=-1, keepdims=True)
        by_token = mixed.reshape(model.heads, count, -1).swapaxes(0, 1).reshape(count, -1)
        return self._linear(f"{name}.o_proj", by_token)

    def _mlp(self, name: str, x: Floats) -> Floats:
        gate = self._linear(f"{name}.gate_proj", x)
        silu = gate * (1 + np.tanh(gate / 2)) / 2  # The form with exp overflows.
        return self._linear(f"{name}.down_proj", silu * self._linear(f"{name}.up_proj", x))

    def _norm(self, name: str, x: Floats) -> Floats:
        mean_square = np.mean(x * x, axis=-1, keepdims=True)
        unit: Floats = x / np.sqrt(mean_square + self.architecture.norm_epsilon)
        return unit * self._weights[f"{name}.weight"]

    def _linear(self, name: str, x: Floats) -> Floats:
        y = x @ self._weights[f"{name}.weight"].T
        bias = self._weights.get(f"{name}.bias")
        return y if bias is None else y + bias


def _rotate(x: Floats, cos: Floats, sin: Floats) -> Floats:
    half = x.shape[-1] // 2
    first, second = x[..., :half], x[..., half:]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
