"""A rolling 64-bit hash of a token sequence, which is all that the simulator knows of it."""

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

_MODULUS = 1 << 64
_MASK = _MODULUS - 1
_MULTIPLIER = 0x9E3779B97F4A7C15
_INVERSE = pow(_MULTIPLIER, -1, _MODULUS)


def roll(state: int, token: int) -> int:
    """The hash of a sequence, from the hash of all but its last token. The empty one's is 0."""
    return (state + token + 1) * _MULTIPLIER & _MASK


def prefix_hashes(tokens: list[int], state: int = 0) -> Hashes:
    """`roll` after each token in turn, in closed form because prompts are long."""
    terms = np.array(tokens, np.uint64) + np.uint64(1)
    terms[:1] += np.uint64(state)
    powers = np.full(len(tokens), _MULTIPLIER, np.uint64).cumprod()
    inverse_powers = np.full(len(tokens), _INVERSE, np.uint64).cumprod()
    hashes: Hashes = (terms * inverse_powers).cumsum() * powers * np.uint64(_MULTIPLIER)
    return hashes


def spread(hashes: Hashes, count: int) -> NDArray[np.int64]:
    """For each hash, `count` unrelated numbers of 31 bits."""
    multipliers = np.full(count, _MULTIPLIER, np.uint64).cumprod()
    folded = hashes ^ (hashes >> np.uint64(32))
    numbers: Hashes = folded[:, None] * multipliers >> np.uint64(33)
    return numbers.view(np.int64)


def fingerprint(value: object) -> int:
    """64 bits that stand for a value, in every process alike."""
    return int.from_bytes(blake2b(repr(value).encode(), digest_size=8).digest())
