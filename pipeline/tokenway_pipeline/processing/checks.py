"""Checks that a chunk's columns agree with its ids, and with what was asked."""

from tokenway_pipeline.engine import Logprobs
from tokenway_pipeline.preparation.prepared import Sample

# The output's name, and what is wrong with it.
Fault = tuple[str, str]
MISSING = "it was asked for, and the worker did not return it"


def check_tokens(sample: Sample, ids: list[int], logprobs: Logprobs | None) -> Fault | None:
    columns, count = logprobs or Logprobs([], []), len(ids)
    if options := sample.logprobs:
        if (scored := min(len(columns.values), len(columns.ids))) != count:
            return _miscount("output_token_logprobs", scored, count)
        if columns.ids != ids:
            return "output_token_logprobs", "their ids are not the output's"
        if options.top and len(columns.top) != count:
            return _miscount("output_top_logprobs", len(columns.top), count)
        if options.token_ids and len(columns.selected) != count:
            return _miscount("output_token_ids_logprobs", len(columns.selected), count)
    if sample.extras and sample.extras.sampling_mask and len(columns.masks) != count:
        return _miscount("output_token_sampling_mask", len(columns.masks), count)
    return None


def stray_id(logprobs: Logprobs, vocab_size: int) -> int | None:
    """One of the likeliest tokens that is outside the vocabulary."""
    for _, ids in logprobs.top:
        if ids and (largest := max(ids)) >= vocab_size:
            return largest
    return None


def _miscount(output: str, entries: int, tokens: int) -> Fault:
    return output, f"{entries} entries came with {tokens} tokens"
