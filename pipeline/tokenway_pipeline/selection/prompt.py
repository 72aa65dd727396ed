"""Finds the bytes by which a job's prompt is compared with others."""

import re
from collections.abc import Mapping
from zlib import crc32

from msgspec import Raw

from tokenway_pipeline.estimates.blocks import Cursor, pack
from tokenway_pipeline.model.packed_ids import from_json
from tokenway_pipeline.preparation.fields import Fields
from tokenway_pipeline.preparation.prepared import Job, Relay

_ID_FIELDS = ("input_ids", "prompt")
# In the order in which a chat template writes them.
_TEXT_FIELDS = ("tools", "system", "instructions", "messages", "text", "prompt", "input", "query")
_INLINE_MEDIA = re.compile(rb';base64,[^"]*')
# Decoding more would hold up other clients' tokens. Such a prompt is compared as text.
_LONGEST_IDS_BYTES = 2 << 20


def read_prompt(job: Job) -> tuple[Cursor, bytes]:
    """Where the job's cache namespace starts, and its ids or else its text."""
    if not isinstance(job, Relay):
        return Cursor.start(job.lora or ""), pack(job.prompt_ids)
    return _namespace(job), _ids(job.fields) or _text(job.fields)


def _namespace(relay: Relay) -> Cursor:
    fields = Fields(relay.fields)
    # A batch is compared as a whole, so its adapters count as one.
    adapter = relay.loras[0] if len(relay.loras) == 1 else relay.loras or fields["lora_id"]
    salt = f"{fields['cache_salt'] or ''}{fields['extra_key'] or ''}"
    return Cursor.start(str(adapter or ""), salt)


def _ids(fields: Mapping[str, Raw]) -> bytes:
    for name in _ID_FIELDS:
        raw = fields.get(name)
        if raw and len(raw) <= _LONGEST_IDS_BYTES and (ids := from_json(bytes(raw))):
            return ids.tobytes()
    return b""


def _text(fields: Mapping[str, Raw]) -> bytes:
    """Still as JSON: a client writes the earlier turns the same way each time."""
    text = b"".join([fields[name] for name in _TEXT_FIELDS if name in fields])
    # A picture has far fewer tokens than its bytes suggest.
    text = _INLINE_MEDIA.sub(lambda media: b"%d" % crc32(media[0]), text)
    return text or bytes(fields.get("input_ids", b""))
