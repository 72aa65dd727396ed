"""Checks that a chunk's columns agree with its ids, and with what was asked."""

from tokenway_pipeline.engine import Logprobs
from tokenway_pipeline.preparation.prepared import Sample

# The output's name, and what is wrong with it.
Fault = tuple[str, str]
MISSING = "it was asked for, and the worker did not return it"


def check_tokens(sample: Sample, ids: list[int], logprobs: Logprobs | None) -> Fault | None:
    columns = logprobs or Logprobs([], [])
    counts = {}
    if options := sample.logprobs:
        if columns.ids != ids and len(columns.ids) == len(ids):
            return "output_token_logprobs", "their ids are not the output's"
        counts["output_token_logprobs"] = min(len(columns.values), len(columns.ids))
        if options.top:
            counts["output_top_logprobs"] = len(columns.top)
        if options.token_ids:
            counts["output_token_ids_logprobs"] = len(columns.selected)
    if sample.extras and sample.extras.sampling_mask:
        counts["output_token_sampling_mask"] = len(columns.masks)
    for name, count in counts.items():
        if count != len(ids):
            return name, f"{count} entries came with {len(ids)} tokens"
    return None
