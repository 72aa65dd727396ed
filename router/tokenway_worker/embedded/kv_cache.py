"""The keys and values of one sequence."""

import numpy as np

from tokenway_worker.embedded.checkpoint import Architecture, Floats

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
