"""From logits to a token and its logprobs, in SGLang's order.

Penalties, biases and llguidance's grammar come first, then the temperature. Output logprobs are
taken there, before top-k, top-p and min-p narrow the choice. Prompt logprobs come from the plain
logits.
"""

import json
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, StructTag, grammar_from
from numpy.typing import NDArray

from tokenway_worker.core.generation import Generation
from tokenway_worker.core.job import Constraint, LogprobsWanted, Sampling
from tokenway_worker.core.model_card import ModelCard
from tokenway_worker.core.outputs import Row, Tokens
from tokenway_worker.engines.embedded.checkpoint import Floats
from tokenway_worker.errors import RefusalError


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, constraint: Constraint, vocabulary: LLTokenizer, special: set[str]) -> None:
        self._kind = constraint.kind
        try:
            definition = _definition(constraint, special)
        except (ValueError, LookupError, TypeError, AssertionError) as error:
            raise RefusalError(self._kind, f"{type(error).__name__}: {error}") from None
        self._matcher = LLMatcher(vocabulary, definition, log_level=0)
        self._consumed = 0
        self._raise_if_broken()

    def allowed_after(self, output: list[int]) -> NDArray[np.bool_]:
        """For each id, whether it may come next. Where the grammar ends, only EOS may."""
        if not self._matcher.is_stopped():
            # On a decode worker, this includes the token that prefill drew.
            self._matcher.consume_tokens(output[self._consumed :])
            self._consumed = len(output)
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8).astype(bool)
        self._raise_if_broken()
        return allowed

    def _raise_if_broken(self) -> None:
        if self._matcher.is_error():
            # The message can quote the whole grammar, which is more than a gRPC status carries.
            raise RefusalError(self._kind, self._matcher.get_error()[:1000])


class Grammars:
    def __init__(self, card: ModelCard) -> None:
        self._card = card

    def compile(self, constraint: Constraint) -> Grammar:
        if self._card.tokenizer is None:
            raise RefusalError(constraint.kind, "needs a worker with a tokenizer")
        try:
            return Grammar(constraint, self._vocabulary, self._special_tokens)
        except ValueError as error:
            raise RefusalError(constraint.kind, f"the tokenizer does not fit: {error}") from None

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """From the file, so that the version of `tokenizers` does not matter."""
        card = self._card
        assert card.tokenizer_folder, "a tokenizer comes from a folder"
        source = (card.tokenizer_folder / "tokenizer.json").read_text(encoding="utf-8")
        return LLTokenizer(source, n_vocab=card.vocab_size, eos_token=list(card.eos_ids) or None)

    @cached_property
    def _special_tokens(self) -> set[str]:
        vocabulary = self._vocabulary
        ids = filter(vocabulary.is_special_token, range(vocabulary.vocab_size))
        return {vocabulary.decode_str([token]) for token in ids}


def _definition(constraint: Constraint, special: set[str]) -> str:
    if constraint.kind != "structural_tag":
        return grammar_from(constraint.kind, constraint.text)
    tag = json.loads(constraint.text)
    if "structures" not in tag:
        raise ValueError("llguidance takes only the form with `structures` and `triggers`")
    tags = [
        StructTag(
            trigger=next(
                filter(structure["begin"].startswith, tag["triggers"]), structure["begin"]
            ),
            begin=structure["begin"],
            grammar=structure["schema"],
            end=structure["end"],
        )
        for structure in tag["structures"]
    ]
    return StructTag.to_grammar(tags, assume_special=any(t.trigger in special for t in tags))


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
