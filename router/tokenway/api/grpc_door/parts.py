"""The parts of a choice that are written alike for both kinds of worker."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from tokenway.v1 import inference_pb2 as pb
from tokenway_pipeline.engine import Row


def add_rows(
    candidates: pb.Candidates, rows: Sequence[Row], pieces: Mapping[int, bytes] | None = None
) -> None:
    if rows:
        ids = list(chain.from_iterable(ids for _, ids in rows))
        candidates.counts.extend([len(ids) for _, ids in rows])
        candidates.values.extend(chain.from_iterable(values for values, _ in rows))
        candidates.token_ids.extend(ids)
        if pieces is not None:
            candidates.tokens.extend(map(pieces.__getitem__, ids))


def set_matched_stop(choice: pb.Choice, matched: object) -> None:
    if isinstance(matched, str):
        choice.matched_text = matched
    elif isinstance(matched, int):
        choice.matched_token_id = matched


def add_up_usage(samples: Iterable[tuple[int, pb.Usage]]) -> pb.Usage:
    """Each sample comes with its prompt's number. A prompt counts once, with its first sample."""
    total, prompts = pb.Usage(), set()
    for prompt, usage in samples:
        total.completion_tokens += usage.completion_tokens
        if prompt not in prompts:
            prompts.add(prompt)
            total.prompt_tokens += usage.prompt_tokens
            total.cached_tokens += usage.cached_tokens
    return total
