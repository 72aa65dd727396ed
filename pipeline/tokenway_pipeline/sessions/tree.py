"""A session in memory: its turns as a tree, in which each leaf ends a trajectory."""

from array import array
from collections.abc import Sequence

from tokenway_pipeline.model.packed_ids import PackedIds
from tokenway_pipeline.sessions.records import ID_BYTES, Header, Turn


class Session:
    """It only grows, so a thread may read it while the event loop adds turns."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.turns: list[Turn] = []  # in the order in which they were recorded
        self.by_id: dict[str, Turn] = {}
        self.by_reply: dict[bytes, list[Turn]] = {}  # by `Said.digest`
        self.by_request: dict[bytes, list[Turn]] = {}  # by `Turn.asked`

    @property
    def tenant(self) -> str | None:
        return self.turns[0].tenant if self.turns else self.header.tenant

    def is_open_to(self, tenant: str) -> bool:
        return self.tenant in (None, tenant)

    def add(self, turn: Turn) -> None:
        self.by_id[turn.id] = turn
        self.by_reply.setdefault(turn.said.digest, []).append(turn)
        self.by_request.setdefault(turn.asked, []).append(turn)
        self.turns.append(turn)

    def path(self, turn: Turn) -> list[Turn]:
        """From its root to this turn."""
        path = [turn]
        while (parent := path[-1].parent) is not None:
            path.append(self.by_id[parent])
        return path[::-1]

    def leaves(self) -> list[Turn]:
        turns = self.turns.copy()
        parents = {turn.parent for turn in turns}
        return [turn for turn in turns if turn.id not in parents]

    def superseded(self) -> set[str]:
        """The turns that the agent dropped, for another reply to the same request."""
        turns = self.turns.copy()
        went_on = {turn.root.follows if turn.root else turn.parent for turn in turns}
        answered = {(turn.asked, turn.setup) for turn in turns if turn.id in went_on}
        return {t.id for t in turns if t.id not in went_on and (t.asked, t.setup) in answered}


def tokens_of(path: Sequence[Turn]) -> PackedIds:
    packed = bytearray()
    for turn in path:
        del packed[turn.kept * ID_BYTES :]  # a stop token, where the template writes another
        packed += turn.prompt
        packed += turn.output
    return array("I", packed)
