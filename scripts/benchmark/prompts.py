"""Prompts that no cache has seen, and that are the same in every run."""

import copy
import random
import re
from itertools import accumulate
from typing import Self

from tokenway_pipeline.model.tokenizer import Tokenizer

_WORD, _ENDING = re.compile(rb" [a-z]{2,}"), re.compile(rb"[a-z]{2,5}")
# Real text keeps bringing names and rare words, which a tokenizer's word cache does not hold.
_COINED_WORD_SHARE = 0.05
_NUMBER_SHARE = 0.01
_COMMA_SHARE = 0.06


class Prompts:
    """Text is the vocabulary's words at Zipf's frequencies, in sentences and paragraphs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._random = random.Random(0)
        self._ids = [id_ for id_ in range(tokenizer.size) if id_ not in tokenizer.special_tokens]
        pieces = [tokenizer.piece(id_) for id_ in self._ids]
        # BPE gives out its ids roughly in order of frequency.
        self._words = [piece[1:].decode() for piece in pieces if _WORD.fullmatch(piece)]
        self._endings = [piece.decode() for piece in pieces if _ENDING.fullmatch(piece)]
        self._zipf = list(accumulate(1 / (rank + 3) for rank in range(len(self._words))))

    def anew(self) -> Self:
        """The same prompts from the start, without reading the vocabulary again."""
        fresh = copy.copy(self)
        fresh._random = random.Random(0)
        return fresh

    def ids(self, count: int) -> list[int]:
        return self._random.choices(self._ids, k=count)

    def text(self, characters: int) -> str:
        sentences, length = [], 0
        while length < characters:
            sentences.append(self._sentence())
            length += len(sentences[-1])
        return "".join(sentences)[:characters]

    def _sentence(self) -> str:
        draw = self._random
        words = draw.choices(self._words, cum_weights=self._zipf, k=draw.randint(6, 30))
        ending = ".\n\n" if draw.random() < 0.2 else ". "
        return " ".join(map(self._vary, words)).rstrip(",").capitalize() + ending

    def _vary(self, word: str) -> str:
        draw = self._random
        if draw.random() < _COINED_WORD_SHARE:
            word = draw.choice(self._words) + draw.choice(self._endings)
        elif draw.random() < _NUMBER_SHARE:
            word = str(draw.randrange(3000))
        return word + "," if draw.random() < _COMMA_SHARE else word
