"""What a mixture-of-experts model records at each position, made up from the sequence's hash."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenway_worker.job import RowKind
from tokenway_worker.simulator.hashing import Hashes, prefix_hashes, spread
from tokenway_worker.simulator.settings import SimulatorSettings


def expected_rows(kind: RowKind, tokens: list[int], settings: SimulatorSettings) -> NDArray[Any]:
    """One row for each token, which depends on that token and on all before it."""
    return make_rows(kind, prefix_hashes(tokens), 0, settings)


def make_rows(
    kind: RowKind, hashes: Hashes, start: int, settings: SimulatorSettings
) -> NDArray[Any]:
    """`hashes[i]` is that of the sequence up to and including position `start + i`."""
    match kind:
        case "routed_experts":
            return _experts(hashes, settings)
        case "indexer_topk":
            return _attended_positions(hashes, start, settings)
        case "hidden_states":
            # From -1 to 1, in steps that float32 and JSON both carry exactly.
            return (spread(hashes, settings.hidden_size) % 4096 / 2048 - 1).astype("<f4")


def _experts(hashes: Hashes, settings: SimulatorSettings) -> NDArray[Any]:
    """A run of neighbouring experts for each layer, so that none is picked twice."""
    count = settings.num_experts
    runs = (np.arange(count)[:, None] + np.arange(settings.experts_per_token)) % count
    return runs.astype("<i4").take(spread(hashes, settings.num_layers) % count, axis=0)


def _attended_positions(hashes: Hashes, start: int, settings: SimulatorSettings) -> NDArray[Any]:
    """Positions up to the row's own, padded with -1 while there are too few of them."""
    visible = np.arange(start + 1, start + 1 + len(hashes))[:, None, None]
    places = np.arange(settings.indexer_topk)
    picked = (spread(hashes, settings.indexer_layers)[:, :, None] + places) % visible
    return np.where(places < visible, picked, -1).astype("<i4")
