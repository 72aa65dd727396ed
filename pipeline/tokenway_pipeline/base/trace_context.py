"""W3C trace context, which ties a worker's spans to those of its caller."""

import re
from collections.abc import Mapping

# Headers, which are safe to send as gRPC metadata too. Empty outside a trace.
TraceContext = tuple[tuple[str, str], ...]

TRACE_HEADERS = PARENT, STATE = "traceparent", "tracestate"
_is_parent = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]{0,200})?"
).fullmatch
_is_state = re.compile(r"[ -~]{1,1024}").fullmatch


def read_trace_context(headers: Mapping[str, str]) -> TraceContext:
    """What is malformed is left out, as the standard asks."""
    if PARENT not in headers or not _is_parent(parent := headers[PARENT]):
        return ()
    state = headers.get(STATE, "").replace("\t", " ").strip()
    return ((PARENT, parent), (STATE, state)) if _is_state(state) else ((PARENT, parent),)


def with_trace_context(headers: Mapping[str, str], trace: TraceContext) -> Mapping[str, str]:
    others = {name: value for name, value in headers.items() if name.lower() not in TRACE_HEADERS}
    return others | dict(trace)
