"""A call's metadata, both ways, and its request."""

import re
from collections.abc import Mapping

from multidict import CIMultiDict

from tokenway.api.grpc_door.statuses import Context
from tokenway_pipeline.errors import TokenwayError

_is_passed_on = re.compile(r"x-[a-z0-9_.-]+(?<!-bin)").fullmatch


def read_headers(context: Context) -> Mapping[str, str]:
    """The metadata, less what only gRPC understands."""
    return CIMultiDict(
        (name, value)
        for name, value in context.invocation_metadata() or ()
        if isinstance(value, str) and not name.startswith("grpc-")
    )


def as_metadata(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that describe the reply rather than its HTTP, where metadata can hold them."""
    return {
        name.lower(): value
        for name, value in headers.items()
        if _is_passed_on(name.lower()) and value.isascii() and value.isprintable()
    }


async def read_request(context: Context) -> bytes:
    data = await context.read()
    if not isinstance(data, bytes):
        raise TokenwayError(400, "the call brought no request message")
    return data
