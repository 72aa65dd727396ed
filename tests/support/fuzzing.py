"""Seeded fuzzing. With FUZZ_SECONDS set, each test goes on to new seeds for that long."""

import itertools
import os
import time
from random import Random


def fuzz(check, rounds):
    """Calls `check` with a new `Random` each time. A failure says which seed gave it."""
    end = time.monotonic() + float(os.environ.get("FUZZ_SECONDS", 0))
    for seed in itertools.count():
        if seed >= rounds and time.monotonic() > end:
            print(f"fuzzed with {seed} seeds")
            return
        try:
            check(Random(seed))
        except Exception as error:
            error.add_note(f"with Random({seed})")
            raise


def cut(data, random, most=12):
    """In pieces, none of them empty."""
    cuts = sorted(random.choices(range(len(data) + 1), k=random.randrange(most + 1)))
    return [data[a:b] for a, b in itertools.pairwise([0, *cuts, len(data)]) if a < b]


def damage(data, random):
    """With a few bytes changed, dropped, added, or copied from elsewhere in it."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 8])):
        at, source = random.randrange(len(data) + 1), random.randrange(len(data) + 1)
        flipped = bytes(byte ^ 1 << random.randrange(8) for byte in data[at : at + 1])
        copied = data[source : source + random.randrange(40)]
        new = random.choice([flipped, flipped, random.randbytes(random.randrange(3)), copied])
        data[at : at + random.choice([len(new), len(new), 0, 9])] = new
    return bytes(data)
