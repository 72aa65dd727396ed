"""A worker's whole reply, which is gathered in pieces and sent at its end."""

from collections.abc import Iterator, Mapping

from tokenway_pipeline.preparation.prepared import Relay
from tokenway_pipeline.processing.relay.checks import token_counts
from tokenway_pipeline.processing.relay.editor import Editor
from tokenway_pipeline.processing.relay.pieces import PieceCutter
from tokenway_pipeline.processing.reply import Reply


class WholeBody:
    __slots__ = ("_counts", "_editor", "_head", "_pieces", "_relay", "_reply", "cutter", "flush")

    def __init__(
        self, relay: Relay, reply: Reply, editor: Editor, head: tuple[int, Mapping[str, str]]
    ) -> None:
        self._relay, self._reply, self._editor, self._head = relay, reply, editor, head
        self.cutter = PieceCutter()
        self.flush = self.cutter.flush
        self._pieces: list[bytes] = []
        self._counts = [0, 0, 0]

    def take(self, piece: bytes, owes_prefill: bool) -> bytes:
        """The client sees nothing yet."""
        piece = self._editor.restore_ids(piece)
        self._pieces.append(piece)
        self._editor.sightings.scan(piece)
        return b""

    def counts(self) -> list[int]:
        """The prompt, cached and completion tokens of a complete reply."""
        self._counts = token_counts(self._relay.route, self._pieces)
        return self._counts

    def finish(self) -> None:
        editor, client = self._editor, self._reply.client
        self._reply.note_first_token()
        pieces, self._pieces = self._pieces, []
        prompt, _, completion = self._counts
        body = editor.edit_whole(pieces) if editor.parses else _letting_go(pieces)
        editor.report_missing_outputs(has_rows=prompt + completion - 1 != self._relay.experts_start)
        client.set_head(*self._head)
        client.send(body, None if editor.merges else sum(map(len, pieces)))


def _letting_go(pieces: list[bytes]) -> Iterator[bytes]:
    """A piece that was sent makes room for another reply's."""
    pieces.reverse()
    while pieces:
        yield pieces.pop()
