"""Which headers cross the router."""

from collections.abc import Mapping

# They describe one connection, or a body that the router has decoded or changed.
_OWN = {
    *("connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding"),
    *("upgrade", "content-length", "content-encoding"),
}
_NOT_TO_WORKERS = _OWN | {
    "host",
    "expect",
    "accept-encoding",
    "content-type",
    "proxy-authorization",
}
_NOT_TO_CLIENTS = _OWN | {"date", "server", "x-request-id"}
_CREDENTIALS = {"authorization", "x-api-key"}


def for_worker(headers: Mapping[str, str], *, with_credentials: bool) -> dict[str, str]:
    left_out = _NOT_TO_WORKERS if with_credentials else _NOT_TO_WORKERS | _CREDENTIALS
    return _passing(headers, left_out) | {"Content-Type": "application/json"}


def for_client(headers: Mapping[str, str]) -> dict[str, str]:
    return _passing(headers, _NOT_TO_CLIENTS)


def _passing(headers: Mapping[str, str], left_out: set[str]) -> dict[str, str]:
    if options := headers.get("Connection"):  # It names more headers that are for one hop only.
        left_out = left_out.union(options.lower().replace(",", " ").split())
    # Bytes that are not UTF-8 arrive as surrogates, which cannot be written again.
    return {
        name: value
        for name, value in headers.items()
        if name.lower() not in left_out and value.replace("\t", " ").isprintable()
    }
