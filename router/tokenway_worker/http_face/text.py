"""A sample's text, from its ids as they come."""

import codecs

from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_worker.http_face.bodies import SamplingParams
from tokenway_worker.outputs import Finish


class TextStream:
    """Holds back part of a character, and whatever could be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, stops: list[str]) -> None:
        self._pieces = tokenizer.pieces
        self._skipped = {} if params.skip_special_tokens is False else tokenizer.special_tokens
        self._keep_stop = params.no_stop_trim
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def feed(self, ids: list[int], finish: Finish | None) -> str:
        if finish and finish.matched_id is not None and not self._keep_stop:
            ids = ids[:-1]
        data = b"".join([self._pieces[token] for token in ids if token not in self._skipped])
        text = self._held + self._decoder.decode(data, final=finish is not None)
        if finish is None:
            end = min((_unfinished_at(stop, text) for stop in self._stops), default=len(text))
            self._held = text[end:]
            return text[:end]
        if finish.matched_text is None:
            return text
        before, stop, _ = text.partition(finish.matched_text)
        return before + stop if self._keep_stop else before


def _unfinished_at(stop: str, text: str) -> int:
    starts = range(max(len(text) - len(stop), 0), len(text))
    return next((at for at in starts if stop.startswith(text[at:])), len(text))


def token_text(tokenizer: Tokenizer | None, token: int) -> str:
    return tokenizer.piece(token).decode(errors="replace") if tokenizer else f"token_id:{token}"
