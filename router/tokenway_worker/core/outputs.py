"""What an engine produces. These are msgspec structs, as they also travel within a pair."""

from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenway_worker.core.job import RowKind
from tokenway_worker.errors import RefusalError


class Row(NamedTuple):
    """The logprobs of several candidates for one position."""

    values: list[float]
    ids: list[int]


class Tokens(Struct):
    """A run of tokens. A column has an entry for each token, or none if it was not asked for."""

    ids: list[int] = []
    logprobs: list[float] = []
    top: list[Row] = []
    selected: list[Row] = []
    masks: list[Row] = []

    def extend(self, more: "Tokens") -> None:
        self.ids += more.ids
        self.logprobs += more.logprobs
        self.top += more.top
        self.selected += more.selected
        self.masks += more.masks

    def between(self, start: int, end: int) -> "Tokens":
        span = slice(start, end)
        return Tokens(
            self.ids[span],
            self.logprobs[span],
            self.top[span],
            self.selected[span],
            self.masks[span],
        )


class Prefilled(Struct):
    """The result of reading a prompt."""

    first_token: Tokens
    cached_tokens: int = 0
    scored_prompt: Tokens | None = None
    """The prompt's tokens after `LogprobsWanted.prompt_start`."""


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length", "abort"]
    matched_id: int | None = None
    matched_text: str | None = None


class Rows(NamedTuple):
    """A row for each position from `start` on."""

    start: int
    values: NDArray[Any]


class VersionSpan(Struct, frozen=True):
    """The output's tokens from `start` up to `end` were sampled by these weights."""

    version: str
    start: int
    end: int


class Extras(Struct):
    """What comes only with the end of a request."""

    rows: dict[RowKind, Rows] = {}
    store_ref: dict[str, Any] | None = None


def embedding_of(extras: Extras, dimensions: int | None = None) -> NDArray[Any]:
    """The prompt's last hidden state, scaled to length 1."""
    rows = extras.rows.get("hidden_states")
    if rows is None or not len(rows.values):
        raise RefusalError("input", "the request ended before the model had read it")
    if (dimensions or 0) > (size := rows.values.shape[1]):
        raise RefusalError("dimensions", f"the model has {size}")
    vector = rows.values[-1, :dimensions]
    unit: NDArray[Any] = vector / (np.linalg.norm(vector) or 1)
    return unit
