"""What an engine produces. These are msgspec structs, as they also travel within a pair."""

from typing import Literal, NamedTuple

from msgspec import Struct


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

    def extend(self, more: "Tokens") -> None:
        self.ids += more.ids
        self.logprobs += more.logprobs
        self.top += more.top
        self.selected += more.selected

    def between(self, start: int, end: int) -> "Tokens":
        span = slice(start, end)
        return Tokens(self.ids[span], self.logprobs[span], self.top[span], self.selected[span])


class Prefilled(Struct):
    """The result of reading a prompt."""

    first_token: Tokens
    cached_tokens: int = 0
    scored_prompt: Tokens | None = None
    """The prompt's tokens after `LogprobsWanted.prompt_start`."""


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length", "abort"]
    matched_id: int | None = None
