"""Finds the token that completes a stop string."""

from tokenway_pipeline.model.tokenizer import Tokenizer


class StopStrings:
    """Compares bytes, since a token can hold part of a character."""

    def __init__(self, strings: list[str], tokenizer: Tokenizer) -> None:
        self._stops = [string.encode() for string in strings]
        self._longest = max(map(len, self._stops))
        self._pieces = tokenizer.pieces
        self._tail = b""

    def feed(self, ids: list[int]) -> tuple[int, str] | None:
        """The index of the first id that completes a string, and the string that starts first."""
        for at, token in enumerate(ids):
            tail = self._tail = self._tail[-self._longest :] + self._pieces[token]
            if found := [stop for stop in self._stops if stop in tail]:
                return at, min(found, key=tail.find).decode()
        return None
