"""Cuts a worker's bytes so that they can be searched and edited piece by piece.

A reply can be 80 MB. Joining or parsing it whole would double its memory and stall other streams.
"""

# No key, with the start of its value, reaches further than this from the comma before it.
_KEY_REACH = 512
_OUTLINE_STEP = 4096


class PieceCutter:
    """Gives pieces that never end inside a key, or between a key and the start of its value."""

    __slots__ = ("_tail",)

    def __init__(self) -> None:
        self._tail = b""

    def feed(self, data: bytes) -> bytes:
        data = self._tail + data
        cut = data.rfind(b",", -_KEY_REACH)
        if cut < 0:
            cut = len(data) if len(data) >= _KEY_REACH else 0
        self._tail = data[cut:]
        return data[:cut]

    def flush(self) -> bytes:
        tail, self._tail = self._tail, b""
        return tail


def outline(piece: bytes) -> bytes:
    """The piece less its long stretches without a quote, such as the insides of tensors.

    Every key is kept with the start of its value, and there is far less to search.
    """
    if len(piece) <= _OUTLINE_STEP:
        return piece
    kept, end = [], 0
    while (start := piece.find(b'"', end)) >= 0:
        last_quote = piece.rfind(b'"', start, start + _OUTLINE_STEP)
        kept.append(piece[end : min(start, end + _KEY_REACH)])
        end = last_quote + 1
        kept.append(piece[start:end])
    return b"".join([*kept, piece[end : end + _KEY_REACH]])
