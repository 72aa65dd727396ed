"""The output of one request: an engine extends it, and a reader takes it in chunks."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import chain, repeat

from tokenway_pipeline.model.tokenizer import Tokenizer
from tokenway_worker.core.job import Job
from tokenway_worker.core.model_card import ModelCard
from tokenway_worker.core.outputs import Extras, Finish, Prefilled, Tokens, VersionSpan
from tokenway_worker.settings import WorkerSettings

_NEVER = sys.maxsize


class Generation:
    def __init__(self, job: Job, card: ModelCard, settings: WorkerSettings) -> None:
        self.job = job
        self.role = settings.disaggregation_mode
        self.weight_version = settings.weight_version
        """That of the latest tokens."""
        self.earlier_versions: list[VersionSpan] = []
        self.collect_extras: Callable[[], Extras] = Extras
        self.prefilled: Prefilled | None = None
        self.output = Tokens()
        self.finish: Finish | None = None
        self.halted = False
        """No more tokens will be taken."""
        self.stop_ids = frozenset((*job.stopping.stop_token_ids, *card.eos_ids))

        # An engine may change these while it admits the request.
        self.rank = 0
        self.prompt_tokens = 0 if job.images else len(job.prompt)
        """With its images expanded, and 0 until they are."""
        self.on_halt: Callable[[], None] | None = None
        self.budget = 1 if self.role == "prefill" else card.context_length - len(job.prompt)
        if job.stopping.max_new_tokens is not None:
            self.budget = min(self.budget, job.stopping.max_new_tokens)
        self.cutoff = _NEVER
        """The output halts at this length without finishing."""
        interval = job.stream_interval or settings.stream_interval
        self.chunk_sizes: Iterator[int] = chain([1], repeat(interval))

        strings, tokenizer = job.stopping.stop_strings, card.tokenizer
        self.stop_strings = StopStrings(strings, tokenizer) if strings and tokenizer else None
        self._error: BaseException | None = None
        self._wake_reader_at = _NEVER
        self._is_hurried = False
        self._progress = asyncio.Event()
        self._closed = asyncio.Event()

    @property
    def room_left(self) -> int:
        return min(self.budget, self.cutoff) - len(self.output.ids)

    @property
    def may_stop(self) -> bool:
        """Whether the next token may be one of `stop_ids`."""
        return len(self.output.ids) >= self.job.stopping.min_new_tokens

    def begin(self, prefilled: Prefilled) -> None:
        self.prefilled = prefilled
        if self.budget == 0:
            # A request that only scores its prompt still learns about the token after it.
            self.output.selected += prefilled.first_token.selected
        self.extend(prefilled.first_token)

    def extend(self, tokens: Tokens) -> None:
        """Takes tokens up to the first that ends the output."""
        if self.halted:
            return
        ids = tokens.ids[: self.room_left]
        finish = None
        if not self.job.stopping.ignore_eos and not self.stop_ids.isdisjoint(ids):
            last = next(at for at, token in enumerate(ids) if token in self.stop_ids)
            finish = Finish("stop", ids[last])
            del ids[last + 1 :]
        if self.stop_strings and (found := self.stop_strings.feed(ids, is_over=bool(finish))):
            last, text = found
            finish = Finish("stop", matched_text=text)
            del ids[last + 1 :]
        if finish is None and len(self.output.ids) + len(ids) == self.budget:
            finish = Finish("length")
        self.append(tokens if len(ids) == len(tokens.ids) else tokens.between(0, len(ids)), finish)

    def append(self, tokens: Tokens, finish: Finish | None) -> None:
        """Takes tokens as they are, from a caller that knows where the output ends."""
        self.output.extend(tokens)
        length = len(self.output.ids)
        self.finish = None if length == self.cutoff else finish  # A fault can take the end alone.
        if finish or length == self.cutoff:
            self._halt()
        elif length >= self._wake_reader_at:
            self._progress.set()

    def switch_weights(self, version: str) -> None:
        """The tokens from here on are made by these."""
        if version != self.weight_version:
            self.earlier_versions = [s for s in self.weight_versions() if s.start < s.end]
            self.weight_version = version

    def weight_versions(self) -> list[VersionSpan]:
        earlier, end = self.earlier_versions, len(self.output.ids)
        start = earlier[-1].end if earlier else 0
        if earlier and start == end:
            return earlier
        return [*earlier, VersionSpan(self.weight_version, start, end)]

    def version_at(self, position: int) -> str:
        later = (span.version for span in self.earlier_versions if position < span.end)
        return next(later, self.weight_version) if self.earlier_versions else self.weight_version

    def hurry(self) -> None:
        """From now on, no token waits for its chunk to fill."""
        self._is_hurried = True
        self._progress.set()

    def abort(self) -> None:
        self.finish = Finish("abort")
        self._halt()

    def close(self, error: BaseException | None) -> None:
        """The worker is done with the request."""
        self._error = error
        self._halt()
        self._closed.set()

    async def chunks(self) -> AsyncIterator[Tokens]:
        """The output in pieces of `chunk_sizes`, and then the rest of it."""
        ids, sent = self.output.ids, 0
        for size in self.chunk_sizes:
            # Even an empty chunk waits for the first token, since it reports on the prompt.
            self._wake_reader_at = max(sent + size, 1)
            while len(ids) < self._wake_reader_at and not self.halted:
                if self._is_hurried:
                    if len(ids) > sent:
                        break
                    self._wake_reader_at = sent + 1
                self._progress.clear()
                await self._progress.wait()
            end = min(sent + size, len(ids))
            for span in self.earlier_versions:  # A chunk has one version.
                end = min(end, span.end) if span.end > sent else end
            if self.halted and end == len(ids):
                break
            yield self.output.between(sent, end)
            sent = end
        if self.finish or sent < len(ids):
            yield self.output.between(sent, _NEVER)

    async def outcome(self) -> Finish:
        """Waits for the request's end, and raises what made it fail."""
        await self._closed.wait()
        if self._error:
            raise self._error
        assert self.finish, "only a reader that has left closes a request without a finish"
        return self.finish

    def _halt(self) -> None:
        if self.on_halt and not self.halted:
            self.on_halt()
        self.halted = True
        self._progress.set()


class StopStrings:
    """Finds the token that completes one. It compares bytes, as a token can split a character."""

    def __init__(self, strings: list[str], tokenizer: Tokenizer) -> None:
        self._stops = [string.encode() for string in strings]
        self._longest = max(map(len, self._stops))
        self._pieces = tokenizer.pieces
        self._tail = b""

    def feed(self, ids: list[int], is_over: bool) -> tuple[int, str] | None:
        """The index of the first id that completes a string, and the string that starts first."""
        for at, token in enumerate(ids[:-1] if is_over else ids):
            tail = self._tail = self._tail[-self._longest :] + self._pieces[token]
            if found := [stop for stop in self._stops if stop in tail]:
                return at, min(found, key=tail.find).decode()
        return None
