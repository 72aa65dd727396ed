"""Whether a worker may be given a sample's stop strings.

One that stops by itself need not send a message for each token. The router still finds the end
itself. SGLang looks for the strings in the text of the last few tokens, special ones included.
Where it misses one, the router cuts the output. Where it could find one too many, it is given none.
"""

from functools import lru_cache

from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_pipeline.preparation.prepared import Sample

_MOST_STRINGS = 32  # SGLang refuses more.


def worker_may_stop(sample: Sample) -> bool:
    stops = sample.stops
    return (
        not (sample.sampling.min_new_tokens or stops.skipped_reasoning)
        and len(stops.strings) <= _MOST_STRINGS
        and _match_only_text(stops.strings, sample.model.tokenizer)
    )


@lru_cache(maxsize=64)
def _match_only_text(strings: tuple[str, ...], tokenizer: Tokenizer) -> bool:
    """None can match half a character, or part of a special token, which the router may skip."""
    starts, ends, insides = _parts_of_special_tokens(tokenizer)
    return not any(
        "\N{REPLACEMENT CHARACTER}" in string
        or string.endswith(starts)
        or string.startswith(ends)
        or string in insides
        for string in strings
    )


@lru_cache(maxsize=16)
def _parts_of_special_tokens(tokenizer: Tokenizer) -> tuple[tuple[str, ...], tuple[str, ...], str]:
    tokens = tokenizer.special_tokens.values()
    starts = {token[:at] for token in tokens for at in range(1, len(token))}
    ends = {token[at:] for token in tokens for at in range(1, len(token))}
    return tuple(starts), tuple(ends), "\0".join(token[1:-1] for token in tokens)
