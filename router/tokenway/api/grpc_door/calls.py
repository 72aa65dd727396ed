"""Reads a call's metadata and its request."""

from collections.abc import Mapping

from multidict import CIMultiDict

from tokenway.api.grpc_door.statuses import Context
from tokenway_pipeline.errors import TokenwayError


def read_headers(context: Context) -> Mapping[str, str]:
    """The metadata, less what only gRPC understands."""
    return CIMultiDict(
        (name, value)
        for name, value in context.invocation_metadata() or ()
        if isinstance(value, str) and not name.startswith("grpc-")
    )


async def read_request(context: Context) -> bytes:
    data = await context.read()
    if not isinstance(data, bytes):
        raise TokenwayError(400, "the call brought no request message")
    return data
