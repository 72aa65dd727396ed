"""The rows that a mixture-of-experts model records, made up from hashes, and where they go."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from grpc import StatusCode
from numpy.typing import NDArray

from tokenway_worker.core.generation import Generation
from tokenway_worker.core.job import RowKind
from tokenway_worker.core.outputs import Extras, Rows
from tokenway_worker.engines.simulator.model import Hashes, prefix_hashes, spread
from tokenway_worker.engines.simulator.settings import Fault, SimulatorSettings
from tokenway_worker.errors import RequestError, StartupError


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


class OutputStore:
    """A folder with one .npy file for each output of each request."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder).resolve()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"--output-store-dir: {error}") from None

    def put(self, request_id: str, arrays: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        """Returns the reference. Its key is new even if the request's id was used before."""
        ref = {
            "directory": str(self._folder),
            "key": f"{request_id}/{uuid4().hex}",
            "fields": {
                name: {"dtype": array.dtype.name, "shape": list(array.shape)}
                for name, array in arrays.items()
            },
        }
        try:
            for name, array in arrays.items():
                np.save(output_path(ref, name), array)
        except OSError as error:
            raise RequestError(StatusCode.INTERNAL, f"the output store failed: {error}") from None
        return ref


def output_path(ref: Mapping[str, Any], name: str) -> Path:
    # A client chooses the request's id, so the key cannot be a file name.
    digest = hashlib.sha256(ref["key"].encode()).hexdigest()
    return Path(ref["directory"], f"{digest}.{name}.npy")


_STORED_KINDS: tuple[RowKind, ...] = ("routed_experts", "indexer_topk")


def collect_extras(
    generation: Generation,
    hashes: Hashes,
    settings: SimulatorSettings,
    store: OutputStore | None,
    fault: Fault | None,
) -> Extras:
    """`hashes` has an entry for each token that the model has read."""
    job = generation.job
    rows = {
        kind: _rows(kind, generation, hashes, settings)
        for kind in job.extras.row_starts
        if not (fault and fault.drops(kind))
    }
    if fault and fault.kind == "short_rows" and (experts := rows.get("routed_experts")):
        rows["routed_experts"] = Rows(experts.start, experts.values[:-1])
    if not (store and job.extras.via_store) or (fault and fault.drops("output_store_ref")):
        return Extras(rows)
    stored = {str(kind): rows.pop(kind).values for kind in _STORED_KINDS if kind in rows}
    return Extras(rows, store.put(job.id, stored) if stored else None)


def _rows(
    kind: RowKind, generation: Generation, hashes: Hashes, settings: SimulatorSettings
) -> Rows:
    start, prompt_length = generation.job.extras.row_starts[kind], len(generation.job.prompt)
    if kind == "hidden_states" and generation.prefilled:
        start = max(start, generation.prefilled.cached_tokens)
    if generation.role == "decode":
        if settings.decode_repeats_prompt_rows and kind in _STORED_KINDS:
            # Like rows that another request left behind, these look valid and are wrong.
            hashes = hashes.copy()
            hashes[:prompt_length] = ~hashes[:prompt_length]
        else:
            start = max(start, prompt_length)
    return Rows(start, make_rows(kind, hashes[start:], start, settings))
