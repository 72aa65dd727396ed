"""An RL session as the status page shows it: an outline of its trajectories, and one as text."""

import asyncio
import codecs
from collections.abc import Iterator, Sequence
from typing import Any

from aiohttp import web

from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.fleet import LiveFleet
from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_pipeline.sessions import Sessions
from tokenway_pipeline.sessions.trajectories import Trajectory, read_trajectories

Json = dict[str, Any]


class SessionView:
    def __init__(self, sessions: Sessions, fleet: LiveFleet) -> None:
        self._sessions = sessions
        self._fleet = fleet

    async def get(self, request: web.Request) -> web.Response:
        """`?turn=ID` picks the trajectory, since their numbers change as the session grows."""
        session = await self._sessions.snapshot(request.match_info["session_id"])
        trajectories = await asyncio.to_thread(read_trajectories, session)
        view: Json = {"metadata": session.header.metadata, "trajectories": _outline(trajectories)}
        if trajectories:
            wanted = request.query.get("turn")
            having = (n for n, one in enumerate(trajectories) for t in one.turns if t.id == wanted)
            view["shown"] = next(having, 0)
            shown = trajectories[view["shown"]]
            try:
                tokenizer = await self._tokenizer(shown.turns[0].setup.model)
                view["runs"] = await asyncio.to_thread(_as_text, shown, tokenizer)
            except TokenwayError as error:
                view["problem"] = str(error)
        headers = {"Cache-Control": "no-store"}
        return web.Response(body=encode(view), content_type="application/json", headers=headers)

    async def _tokenizer(self, model: str) -> Tokenizer:
        if (pool := self._fleet.catalog.pools.get(model)) is None:
            raise TokenwayError(503, f"no worker serves {model!r} now, so its ids cannot be read")
        return (await self._fleet.load_model(pool)).tokenizer


def _outline(trajectories: Sequence[Trajectory]) -> list[Json]:
    places: dict[str | None, Json] = {}  # where each turn is first seen, counted from 1
    for number, one in enumerate(trajectories, 1):
        for count, turn in enumerate(one.turns, 1):
            places.setdefault(turn.id, {"trajectory": number, "turn": count})
    outline = []
    for number, one in enumerate(trajectories, 1):
        shared = [places[turn.id] for turn in one.turns if places[turn.id]["trajectory"] != number]
        outline.append(
            {
                "last_turn": one.turns[-1].id,
                "turns": len(one.turns),
                "tokens": len(one.tokens),
                "trained": int(one.loss_mask.sum()),
                "versions": list(dict.fromkeys(span.version for span in one.weight_versions)),
                "superseded": one.superseded,
                "branches_from": shared[-1] if shared else None,
                "reason": one.root.reason,
                "detail": one.root.detail,
                "follows": places.get(one.root.follows),
            }
        )
    return outline


def _as_text(trajectory: Trajectory, tokenizer: Tokenizer) -> list[Json]:
    # A character whose bytes lie in two runs is shown in the later one.
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    ids, runs = trajectory.tokens.tolist(), list(_runs(trajectory))
    for run in runs:
        pieces = b"".join(map(tokenizer.piece, ids[run["start"] : run["end"]]))
        run["text"] = decoder.decode(pieces, final=run is runs[-1])
    return runs


def _runs(trajectory: Trajectory) -> Iterator[Json]:
    """The stretches within which the turn, the mask and the weights stay the same."""
    versions = {span.start: span.version for span in trajectory.weight_versions}
    changes = (trajectory.loss_mask[1:] != trajectory.loss_mask[:-1]).nonzero()[0] + 1
    cuts, start = {*versions, *changes.tolist()}, 0
    for number, (turn, end) in enumerate(zip(trajectory.turns, trajectory.ends, strict=True), 1):
        yield {"start": start, "end": turn.start, "mask": 0}
        start, version = turn.start, None
        for cut in [*sorted(cut for cut in cuts if start < cut < end), end]:
            version = versions.get(start, version)
            mask = int(trajectory.loss_mask[start:cut].any())
            run = {"start": start, "end": cut, "mask": mask, "turn": number, "version": version}
            yield run | ({"finish_reason": turn.finish_reason} if cut == end else {})
            start = cut
