"""Makes the few changes that a relayed reply needs, parsing it only where it must."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.base.lazy_bytes import LazyBytes, ReplyBytes
from tokenway_pipeline.processing.reply import Reply
from tokenway_pipeline.relay.checks import OutputSearch, check_part
from tokenway_pipeline.relay.cutting import outline
from tokenway_pipeline.relay.documents import failure_in, parse, parts_of
from tokenway_pipeline.relay.events import split_events
from tokenway_pipeline.relay.merging import PairMerger
from tokenway_pipeline.relay.tensors import TENSOR_KEYS, TensorShelf

if TYPE_CHECKING:
    from tokenway_pipeline.relay.job import RelayJob

_ID = re.compile(rb'("id"\s*:\s*")([0-9a-f]{32})')
_STORE_REF = re.compile(rb'"output_store_ref"\s*:\s*(?=\{)')
_BRACE_OR_STRING = re.compile(rb'[{}]|"(?:[^"\\]|\\.)*"?')
_LONGEST_STORE_REF = 1 << 16


class Editor:
    def __init__(
        self, relay: "RelayJob", reply: Reply, engine_ids: Mapping[str, str], *, pair: bool
    ) -> None:
        self._relay = relay
        self._reply = reply
        self._client_ids = {
            engine.encode(): encode(client)[1:-1]
            for client, engine in engine_ids.items()
            if engine != client
        }
        self.merges = pair and (
            relay.wants_prompt_logprobs or not relay.outputs.isdisjoint(TENSOR_KEYS)
        )
        self.parses = self.merges or (reply.is_strict and relay.rules.generates)
        self.output_search = OutputSearch(relay, stream=reply.is_stream)
        if pair or self.parses:
            self._shelf = TensorShelf()
            self._merger = PairMerger(relay, self._shelf)
        self._sglext_event: Any = None
        self._has_seen_sglext = False
        self._open_ref = b""  # the start of a store reference that the last piece cut short

    @property
    def is_idle(self) -> bool:
        """Whether nothing more is to be changed or looked for."""
        return not (self._client_ids or self.parses or self.output_search.is_looking)

    def read_prefill(self, pieces: list[bytes], *, stream: bool) -> bool:
        """Whether prefill was aborted. Raises the failure that its 200 may hide."""
        skeleton = self._shelf.lift(pieces)
        payloads = [p for _, p in split_events(skeleton) if p] if stream else [skeleton]
        documents = [parse(payload, keeps_raw=True) for payload in payloads]
        if failure := next(filter(None, map(failure_in, documents)), None):
            raise failure
        self._merger.learn(documents)
        return any(p.finish["type"] == "abort" for doc in documents for p in parts_of(doc))

    def restore_ids(self, piece: bytes) -> bytes:
        if not self._client_ids:
            return piece
        keys, earlier = outline(piece), self._open_ref
        if not (b'"id"' in keys or earlier or b'"output_store_ref"' in keys):
            return piece
        # A store reference may be keyed by the engine's id, and must stay readable.
        text = earlier + piece
        starts = [0] * bool(earlier) + [found.end() for found in _STORE_REF.finditer(text)]
        kept = [_object_span(text, start) for start in starts]
        is_cut = kept and len(text) in kept[-1] and len(kept[-1]) < _LONGEST_STORE_REF
        self._open_ref = text[kept[-1].start :] if is_cut else b""

        def restore(found: re.Match[bytes]) -> bytes:
            if any(len(earlier) + found.start() in span for span in kept):
                return found[0]
            return found[1] + self._client_ids.get(found[2], found[2])

        return _ID.sub(restore, piece)

    def read_whole(self, pieces: list[bytes]) -> tuple[bytes, Any]:
        """The reply less its tensors, as text and parsed. It may run on a thread."""
        skeleton = self._shelf.lift(pieces)
        return skeleton, parse(skeleton, keeps_raw=True)

    def edit_whole(self, skeleton: bytes, document: Any) -> Iterator[bytes]:
        if self._merger.has_sglext and isinstance(document, dict):
            document["sglext"] = document.get("sglext") or {}
        self._merge_and_check(document, whole=True)
        return self._shelf.restore(encode(document) if self.merges else skeleton)

    def edit_events(self, events: bytes) -> bytes:
        """A pair's come out with labels, for `fill_in`."""
        edited: list[bytes] = []
        for event, payload in split_events(events):
            if payload is None:
                edited += [*self._release_sglext({}), event]
                continue
            document = parse(self._shelf.lift([payload]), keeps_raw=True)
            is_usage = document.get("choices") == [] and document.get("usage")
            if self.merges and isinstance(document.get("sglext"), dict) and not is_usage:
                # Its rows cannot be placed without the token counts, which come next.
                edited += self._release_sglext({})
                self._sglext_event, self._has_seen_sglext = document, True
                continue
            if is_usage and self._merger.has_sglext and not self._has_seen_sglext:
                self._sglext_event = {**document, "usage": None, "sglext": {}}
            edited += self._release_sglext(document["usage"] if is_usage else {})
            self._merge_and_check(document, whole=False)
            if not (is_usage and self.merges and self._relay.adds_usage_on_a_pair):
                edited += self._as_event(document) if self.merges else [event]
        return b"".join(edited)

    def fill_in(self, events: bytes) -> ReplyBytes:
        pieces = self._shelf.restore(events)
        return LazyBytes(pieces) if self._shelf.is_long(events) else b"".join(pieces)

    def report_missing_outputs(self, *, has_rows: bool = True) -> None:
        for key, cause in self.output_search.faults():
            from_prefill = self.merges and key in self._merger.placed
            if not from_prefill and (has_rows or key != "routed_experts"):
                self._reply.mismatch(self._relay.id, key, cause)

    def _release_sglext(self, usage: object) -> Iterable[bytes]:
        document, self._sglext_event = self._sglext_event, None
        if document is None:
            return ()
        counts = {"usage": usage} if self._relay.count == 1 else {}
        self._merge_and_check({**document, **counts}, whole=False)
        return self._as_event(document)

    def _as_event(self, document: Any) -> Iterable[bytes]:
        # What was left as the worker wrote it can hold line breaks.
        return [b"data: %b\n\n" % encode(document).replace(b"\n", b" ")]

    def _merge_and_check(self, document: Any, *, whole: bool) -> None:
        try:
            faults = self._merger.merge(document) if self.merges else []
            for part in parts_of(document):
                faults += check_part(self._relay, part, self._shelf, whole=whole)
        except (TypeError, LookupError, ValueError) as error:
            raise WorkerError(502, f"the worker's reply has an unknown shape: {error}") from error
        for fault in faults:
            self._reply.mismatch(self._relay.id, *fault)


def _object_span(text: bytes, start: int) -> range:
    """It reaches past the text's end if the object does."""
    depth = 0
    for token in _BRACE_OR_STRING.finditer(text, start):
        depth += {b"{": 1, b"}": -1}.get(token[0], 0)
        if not depth:
            return range(start, token.end())
    return range(start, len(text) + 1)
