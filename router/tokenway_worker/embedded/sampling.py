"""From logits to a token and its logprobs, in SGLang's order.

Penalties, biases and the grammar come first, then the temperature. Output logprobs are taken there,
before top-k, top-p and min-p narrow the choice. Prompt logprobs come from the plain logits.
"""

import numpy as np

from tokenway_worker.embedded.checkpoint import Floats
from tokenway_worker.embedded.grammar import Grammar
from tokenway_worker.generation import Generation
from tokenway_worker.job import LogprobsWanted, Sampling
from tokenway_worker.outputs import Row, Tokens

_GREEDY_BELOW_TEMPERATURE = 1e-6
# JSON has no infinity, so a token that is ruled out gets the lowest float32 instead.
_LOWEST = float(np.finfo(np.float32).min)


def sample(
    logits: Floats, generation: Generation, grammar: Grammar | None, random: np.random.Generator
) -> Tokens:
    sampling, wanted = generation.job.sampling, generation.job.logprobs
    logits = _adjust(logits, generation)
    if grammar:
        # Below `_LOWEST`, so that a grammar which has ended outranks `min_new_tokens`.
        logits[~grammar.allowed_after(generation.output.ids)] = -np.inf
    if sampling.temperature < _GREEDY_BELOW_TEMPERATURE or sampling.top_k == 1:
        logprobs, token = _log_softmax(logits), int(logits.argmax())
    else:
        logprobs = _log_softmax(logits, sampling.temperature)
        token = _draw(logprobs, sampling, random)
    return _describe(logprobs, token, wanted) if wanted else Tokens([token])


def score(logits: Floats, ids: list[int], wanted: LogprobsWanted) -> Tokens:
    """Prompt logprobs: `logits[i]` is what the model expected in place of `ids[i]`."""
    scored = Tokens()
    for row, token in zip(logits, ids, strict=True):
        scored.extend(_describe(_log_softmax(row), token, wanted))
    return scored


def _adjust(logits: Floats, generation: Generation) -> Floats:
    sampling = generation.job.sampling
    # All three penalties count the output only, never the prompt.
    seen, counts = np.unique(np.array(generation.output.ids, np.intp), return_counts=True)
    lowered = logits[seen] - counts * sampling.frequency_penalty - sampling.presence_penalty
    factor = sampling.repetition_penalty
    logits[seen] = np.where(lowered < 0, lowered * factor, lowered / factor)
    logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    if not generation.may_stop:
        logits[list(generation.stop_ids)] = _LOWEST
    return logits


def _log_softmax(logits: Floats, temperature: float = 1.0) -> Floats:
    with np.errstate(over="ignore"):
        shifted = (logits - logits.max()) / np.float32(temperature)
    logprobs: Floats = np.maximum(shifted - np.log(np.exp(shifted).sum()), _LOWEST)
    return logprobs


def _draw(logprobs: Floats, sampling: Sampling, random: np.random.Generator) -> int:
    candidates = np.argsort(-logprobs)[: sampling.top_k if sampling.top_k > 0 else None]
    chances = np.exp(logprobs[candidates], dtype=np.float64)
    mass_before = np.cumsum(chances) - chances
    chances[(mass_before > sampling.top_p) | (chances < chances[0] * sampling.min_p)] = 0
    return int(random.choice(candidates, p=chances / chances.sum()))


def _describe(logprobs: Floats, token: int, wanted: LogprobsWanted) -> Tokens:
    tokens = Tokens([token], [float(logprobs[token])])
    if count := wanted.top_count:
        best = np.argpartition(-logprobs, count - 1)[:count]
        best = best[np.argsort(-logprobs[best])]
        tokens.top = [Row(logprobs[best].tolist(), best.tolist())]
    if wanted.selected_ids:
        tokens.selected = [Row(logprobs[wanted.selected_ids].tolist(), wanted.selected_ids)]
    return tokens
