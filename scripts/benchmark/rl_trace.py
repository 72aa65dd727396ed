"""Makes up an RL workload: groups of samples that share a prompt, sent a batch at a time."""

import itertools
import random

from tokenway.replay.trace import Record

_BLOCK = 512
_STEP_MILLISECONDS = 120_000
_GAP_MILLISECONDS = 2


def rl_trace(steps: int, groups: int, samples: int, system_blocks: int) -> list[Record]:
    """Every prompt is the same system prompt, and then 200 to 4,000 tokens of its own."""
    chance, new_ids = random.Random(0), itertools.count(system_blocks)
    trace = []
    for step, group in itertools.product(range(steps), range(groups)):
        own = chance.randint(200, 4000)
        ids = [*range(system_blocks), *itertools.islice(new_ids, -(-own // _BLOCK))]
        for sample in range(samples):
            time = step * _STEP_MILLISECONDS + (group * samples + sample) * _GAP_MILLISECONDS
            output = min(2000, round(chance.lognormvariate(6.3, 0.6)))
            trace.append(Record(time, system_blocks * _BLOCK + own, output, ids))
    return trace
