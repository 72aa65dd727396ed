"""Passes a trainer's call on to the HTTP port of a worker's engine."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from tokenway.backends.http.channel import HttpChannel
from tokenway.fleet.member import Member
from tokenway_pipeline.base.errors import WorkerError

_QUOTED_CHARS = 500


async def call_engine(member: Member, path: str, body: Mapping[str, Any], seconds: float) -> Any:
    """Gives the engine's answer. Raises `WorkerError`, in the engine's words if it refuses."""
    if (address := member.http_address) is None:
        known = "an http:// SGLang worker, or a `tokenway worker` with --engine-http-port"
        raise WorkerError(501, f"{path} needs {known}")
    endpoint = replace(member.connection.endpoint, port=address.port)
    channel = HttpChannel(endpoint, "/health", passes_credentials=False)
    try:
        status, content = await channel.exchange("POST", path, seconds, json=body)
    finally:
        await channel.close()
    try:
        answer = msgspec.json.decode(content)
    except ValueError:
        answer = content.decode(errors="replace")
    if status < 300 and not (isinstance(answer, dict) and answer.get("success") is False):
        return answer
    match answer:
        case {"error": {"message": words}} | {"error": words} | {"message": words} | words:
            raise WorkerError(502, f"{path} gave status {status}: {words!s:.{_QUOTED_CHARS}}")
