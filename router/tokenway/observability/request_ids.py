"""The id that ties a reply to its log lines and its trace."""

import re
from collections.abc import Mapping

from tokenway_pipeline.ids import new_id

REQUEST_ID_HEADER = "X-Request-Id"
_is_safe = re.compile(r"[A-Za-z0-9._:/+=@-]{1,128}").fullmatch


def request_id(headers: Mapping[str, str]) -> str:
    """The client's own, where it can stand in a header and a log line as it is."""
    given = headers.get(REQUEST_ID_HEADER)
    return given if given and _is_safe(given) else new_id()
