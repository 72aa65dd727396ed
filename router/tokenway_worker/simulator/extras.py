"""Which rows a finished request returns, and where they go."""

from tokenway_worker.generation import Generation
from tokenway_worker.job import RowKind
from tokenway_worker.outputs import Extras, Rows
from tokenway_worker.simulator.faults import Fault
from tokenway_worker.simulator.hashing import Hashes
from tokenway_worker.simulator.output_store import OutputStore
from tokenway_worker.simulator.rows import make_rows
from tokenway_worker.simulator.settings import SimulatorSettings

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
