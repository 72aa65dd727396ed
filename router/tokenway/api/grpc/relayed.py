"""Turns the reply that an HTTP worker wrote into the door's messages."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tokenway.api.grpc.dialect import Translation
from tokenway.api.grpc.relayed_columns import (
    GenerateColumns,
    Json,
    fill,
    fill_hidden_states,
    read_chat,
)
from tokenway.api.grpc.writers import add_up_usage, set_matched_stop
from tokenway.v1 import inference_pb2 as pb
from tokenway_pipeline.base.errors import TokenwayError
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.relay.documents import SGLEXT_INDEX, Part, failure_in, parse, parts_of
from tokenway_pipeline.relay.events import split_events
from tokenway_pipeline.relay.tensors import TENSOR_KEYS, TensorShelf

_ENVELOPE = ("id", "object", "created", "model", "choices", "usage", "sglext")
# What a choice says in fields of its own, or what its lists' lengths say.
_REDUNDANT = frozenset(
    {"index", "id", "meta_info", "finish_reason", "matched_stop"}
    | {"weight_version", "weight_versions"}
    | {"prompt_tokens", "completion_tokens", "cached_tokens", "indexer_topk_num_layers"}
    | {"output_token_logprobs_length", "output_token_sampling_mask_length"}
    | {f"{side}_{kind}_logprobs" for side in ("input", "output") for kind in ("token", "top")}
)


class RelayedReply:
    def __init__(self, request: Translation) -> None:
        self._request = request
        self._shelf = TensorShelf()
        self._columns: defaultdict[int, GenerateColumns] = defaultdict(GenerateColumns)
        # For each choice, the latest of what only its end tells.
        self._endings: defaultdict[int, Json] = defaultdict(dict)
        self._usages: dict[int, pb.Usage] = {}
        self._total: pb.Usage | None = None

    def whole(self, pieces: Iterable[bytes]) -> pb.Reply:
        reply = pb.Reply()
        with _reading():
            for part in self._parts(pieces):
                choice = reply.choices.add()
                self._read(part, choice)
                self._end(choice)
            if not reply.choices:
                raise ValueError("it holds no choice")
        reply.usage.CopyFrom(self._usage())
        return reply

    def chunks(self, events: bytes) -> Iterator[pb.Chunk]:
        with _reading():
            for payload in filter(None, (payload for _, payload in split_events(events))):
                for part in self._parts([payload]):
                    chunk = pb.Chunk()
                    self._read(part, chunk.choice)
                    if chunk.choice.finish_reason and not self._request.is_chat:
                        self._end(chunk.choice)
                    yield chunk

    def closing_chunks(self) -> Iterator[pb.Chunk]:
        """A chat's tensors follow its finish reason, and their row count follows from its usage."""
        with _reading():
            for index in [index for index, ending in self._endings.items() if _rest(ending)]:
                chunk = pb.Chunk(choice=pb.Choice(index=index))
                self._end(chunk.choice)
                yield chunk
        yield pb.Chunk(usage=self._usage())

    def _parts(self, pieces: Iterable[bytes]) -> list[Part]:
        document = parse(self._shelf.lift(pieces))
        if failure := failure_in(document):
            # Not a `WorkerError`: it comes too late for another attempt.
            raise TokenwayError(failure.status, failure.message, code=failure.code)
        parts = [part for part in parts_of(document) if part.index != SGLEXT_INDEX]
        if self._request.is_chat:
            self._read_envelope(document, parts)
        return parts

    def _read_envelope(self, document: Json, parts: list[Part]) -> None:
        """What has no field goes with the first choice."""
        if usage := document.get("usage"):
            self._total = _read_usage(usage | (usage.get("prompt_tokens_details") or {}))
        if prompt_ids := document.pop("prompt_token_ids", None):  # vLLM's place for them
            for part in parts:
                part.body["prompt_token_ids"] = prompt_ids
        rest = {key: value for key, value in document.items() if key not in _ENVELOPE}
        self._endings[0] |= _present(rest | (document.get("sglext") or {}))

    def _read(self, part: Part, choice: pb.Choice) -> None:
        choice.index, columns, finish = part.index, self._columns[part.index], part.finish
        if self._request.is_chat:
            read_chat(part.body, choice)
            columns.read_masks(part.meta, choice)
        else:
            columns.read(part.body, part.meta, choice)
        self._endings[part.index] |= _present(part.meta | part.body)
        if finish.get("type"):
            choice.finish_reason = finish["type"]
            set_matched_stop(choice, finish.get("matched", part.body.get("matched_stop")))
            if part.meta:
                self._usages[part.index] = _read_usage(part.meta)
                choice.usage.CopyFrom(self._usages[part.index])
                choice.weight_version = part.meta.get("weight_version") or ""
                for span in part.meta.get("weight_versions") or ():
                    version, start, end = span["version"], span["start"], span["end"]
                    choice.weight_versions.add(version=version, start=start, end=end)

    def _end(self, choice: pb.Choice) -> None:
        ending = self._endings.pop(choice.index)
        rest = _rest(ending)
        for key in TENSOR_KEYS:
            if parts := self._shelf.parts.pop(rest.pop(key, ""), None):
                data = b"".join(piece for tensor, _ in parts for piece in tensor.decoded())
                outer = [self._row_count(key, choice.index), ending.get(f"{key}_num_layers")]
                fill(getattr(choice, key), "int32", data, outer)
        fill_hidden_states(choice.hidden_states, rest.pop("hidden_states", []))
        if rest:
            choice.extra_json = encode(rest).decode()

    def _row_count(self, key: str, index: int) -> int | None:
        is_alone = self._request.samples_per_prompt == 1
        usage = self._usages.get(index) or (self._total if is_alone else None)
        if usage is None:
            return None
        start = self._request.fields.get("routed_experts_start_len") or 0
        if key == "routed_experts" and start == -1:
            return usage.completion_tokens
        rows = usage.prompt_tokens + usage.completion_tokens - 1
        return max(0, rows - start if key == "routed_experts" else rows)

    def _usage(self) -> pb.Usage:
        n = self._request.samples_per_prompt
        return self._total or add_up_usage((i // n, self._usages[i]) for i in sorted(self._usages))


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (TypeError, LookupError, ValueError, AttributeError) as error:
        message = f"the worker's reply has an unknown shape: {error}"
        raise TokenwayError(502, message, code="worker_failed") from error


def _rest(ending: Json) -> Json:
    return {key: value for key, value in ending.items() if key not in _REDUNDANT}


def _present(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _read_usage(counts: Json) -> pb.Usage:
    return pb.Usage(**{name: counts.get(name) for name in pb.Usage.DESCRIPTOR.fields_by_name})
