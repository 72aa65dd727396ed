"""Tells the client, and the log, about fields that had no effect."""

import json
import logging
from collections.abc import Sequence
from functools import lru_cache

logger = logging.getLogger(__name__)

WARNING_HEADER = "X-Tokenway-Warning"
_MAX_WARNINGS = 16
_MAX_WARNING_CHARS = 200


def warning_headers(path: str, warnings: Sequence[str]) -> dict[str, str]:
    return {WARNING_HEADER: "; ".join(shown_warnings(path, warnings))} if warnings else {}


def shown_warnings(path: str, warnings: Sequence[str]) -> list[str]:
    shown = [_as_header_text(warning) for warning in warnings[:_MAX_WARNINGS]]
    for warning in shown:
        _log_once(path, warning)
    if len(warnings) > len(shown):
        shown.append(f"and {len(warnings) - len(shown)} more")
    return shown


def _as_header_text(warning: str) -> str:
    """Printable ASCII, since a warning can hold the name of a client's own field."""
    return json.dumps(warning)[1:-1].replace("\x7f", "\\u007f")[:_MAX_WARNING_CHARS]


@lru_cache(maxsize=1024)
def _log_once(path: str, warning: str) -> None:
    logger.warning("%s: %s", path, warning)
