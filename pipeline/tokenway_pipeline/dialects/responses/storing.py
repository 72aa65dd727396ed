"""Responses in the store.

A response is one log: a record for each turn of its conversation, and a last one with the rest of
the response object. It forks the log of the response before it, whose turns it shares.

The log's key is `TENANT/ID`, so another tenant's id is simply unknown. `default` has the bare id.
"""

import logging
import re
from collections.abc import Iterable, Sequence
from hashlib import sha256
from time import monotonic
from typing import Literal, TypeVar

import msgspec

from tokenway_pipeline.base.errors import FieldError, TokenwayError
from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.json import encode
from tokenway_pipeline.base.records import Record
from tokenway_pipeline.base.tenants import DEFAULT_TENANT, Tenant
from tokenway_pipeline.dialects.responses.items import as_listed, kind_of
from tokenway_pipeline.dialects.responses.request import Json
from tokenway_pipeline.ports.store import Fork, Store, StoreError

logger = logging.getLogger(__name__)

RecordT = TypeVar("RecordT", bound=Record)

# Tells our ids from those of an HTTP worker, which keeps its own responses.
ID_MARK = "_tw"
_RESPONSE_ID = re.compile(rf"resp{ID_MARK}[0-9a-f]{{32}}")
_OUTPUT_ID = re.compile(rf"[a-z]+({ID_MARK}[0-9a-f]{{32}})_\d+")
_MARKED_ID = re.compile(r"resp_[0-9a-f]{32}_([0-9a-f]{24})")
_MAX_REFERENCED_RESPONSES = 1000
_SECONDS_BETWEEN_LOGS = 10.0


def new_response_id() -> str:
    return f"resp{ID_MARK}{new_id()}"


def new_worker_response_id(tenant: Tenant) -> str:
    """For a response that an HTTP worker stores. Only its id can say whose it is."""
    return f"resp_{new_id()}_{_mark(tenant)}"


def is_another_tenants(worker_response_id: str, tenant: Tenant) -> bool:
    found = _MARKED_ID.fullmatch(worker_response_id)
    return found is not None and found[1] != _mark(tenant)


def _mark(tenant: Tenant) -> str:
    return sha256(tenant.owner.encode()).hexdigest()[:24]


def output_id(prefix: str, response_id: str, index: int) -> str:
    """It holds the response's, so that a reference to the item needs no index."""
    return f"{prefix}{response_id.removeprefix('resp')}_{index}"


class _Turn(Record):
    version: Literal[1]
    id: str
    input: list[Json]
    output: list[Json]


class _Details(Record):
    version: Literal[1]
    response: Json  # less its output


class Recalled(Record):
    """What was found of the things that a request refers to."""

    turns: Sequence[bytes] = ()  # up to its previous response's
    referenced: Sequence[bytes] = ()  # the turns whose output it names

    @property
    def size(self) -> int:
        return sum(map(len, [*self.turns, *self.referenced]))

    def history(self) -> list[Json]:
        turns = (_decode(_Turn, record) for record in self.turns)
        return [item for turn in turns for item in (*turn.input, *turn.output)]

    def output_items(self) -> dict[str, Json]:
        turns = (_decode(_Turn, record) for record in self.referenced)
        return {item["id"]: item for turn in turns for item in turn.output}


class ResponseStore:
    def __init__(self, store: Store | None, seconds: float) -> None:
        """Without a store it keeps nothing, and finds nothing."""
        self.is_on = store is not None
        self._store = store
        self._seconds = seconds
        self._next_log = 0.0

    async def recall(
        self, tenant: Tenant, previous_id: str | None, items: Iterable[Json]
    ) -> Recalled:
        records = await self._read(tenant, previous_id or "") or ()
        references = (str(item["id"]) for item in items if kind_of(item) == "item_reference")
        ids = {f"resp{found[1]}" for found in map(_OUTPUT_ID.fullmatch, references) if found}
        if len(ids) > _MAX_REFERENCED_RESPONSES:
            raise FieldError("input", f"refers to over {_MAX_REFERENCED_RESPONSES} responses")
        referenced = [last[0] for one in ids if (last := await self._read(tenant, one, -2))]
        return Recalled(records[:-1], referenced)

    async def save(
        self, response: Json, tenant: Tenant, items: list[Json], earlier: Sequence[bytes]
    ) -> bool:
        """A failure costs the client no more than the stored copy."""
        assert self._store is not None
        key, append = _key(tenant, response["id"]), self._store.append
        turn = _Turn(1, response["id"], items, response["output"])
        records = [encode(turn), encode(_Details(1, response | {"output": None}))]
        fork = (
            Fork(_key(tenant, response["previous_response_id"]), len(earlier)) if earlier else None
        )
        try:
            if not await append(key, records, self._seconds, fork):
                # The response before it has gone since it was read.
                await append(key, [*earlier, *records], self._seconds)
        except StoreError as error:
            if monotonic() >= self._next_log:
                self._next_log = monotonic() + _SECONDS_BETWEEN_LOGS
                logger.warning("a response was not stored: %s", error.message)
            return False
        return True

    async def response(self, tenant: Tenant, response_id: str) -> Json:
        turn, details = await self._find(tenant, response_id, -2)
        return _decode(_Details, details).response | {"output": _decode(_Turn, turn).output}

    async def input_items(self, tenant: Tenant, response_id: str) -> list[Json]:
        """Those of the responses before it too, oldest first."""
        turns = [_decode(_Turn, record) for record in (await self._find(tenant, response_id))[:-1]]
        items: dict[str, Json] = {}
        for turn in turns:
            for item in turn.input if turn is turns[-1] else [*turn.input, *turn.output]:
                item_id = item.get("id")
                # A page begins after an id, so each item needs its own.
                if not item_id or not isinstance(item_id, str) or item_id in items:
                    item_id = f"item_{turn.id[-32:]}_{len(items)}"
                items[item_id] = as_listed(item, item_id)
        return list(items.values())

    async def delete(self, tenant: Tenant, response_id: str) -> None:
        store = self._store if _RESPONSE_ID.fullmatch(response_id) else None
        if not (store and await store.delete(_key(tenant, response_id))):
            raise self._not_found(response_id)

    def unknown(self, field: str, given: str, code: str) -> FieldError:
        error = FieldError(field, self._why_unknown(given), code=code)
        error.names_the_unknown = ID_MARK not in given
        return error

    async def _read(self, tenant: Tenant, response_id: str, start: int = 0) -> list[bytes] | None:
        if self._store is None or not _RESPONSE_ID.fullmatch(response_id):
            return None
        return await self._store.read(_key(tenant, response_id), start)

    async def _find(self, tenant: Tenant, response_id: str, start: int = 0) -> list[bytes]:
        if records := await self._read(tenant, response_id, start):
            return records
        raise self._not_found(response_id)

    def _not_found(self, response_id: str) -> TokenwayError:
        message = f"the response {self._why_unknown(response_id)}"
        return TokenwayError(404, message, code="response_not_found")

    def _why_unknown(self, given: str) -> str:
        cause = "it has expired, was deleted, or was never stored"
        if not self.is_on:
            cause = "this router runs with --disable-response-store"
        elif ID_MARK not in given:
            cause = "this router gives no such ids, and an http:// worker keeps its own responses"
        return f"{given[:80]!r} was not found: {cause}"


def _key(tenant: Tenant, response_id: str) -> str:
    return response_id if tenant.owner == DEFAULT_TENANT.name else f"{tenant.owner}/{response_id}"


def _decode(kind: type[RecordT], record: bytes) -> RecordT:
    try:
        return msgspec.json.decode(record, type=kind)
    except msgspec.DecodeError:
        raise StoreError("it holds a response in a format that is unknown here") from None
