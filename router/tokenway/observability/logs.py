"""Log output, as text or as JSON, and the id that ties a reply to its log lines and its trace.

A client's text in a message cannot start a line of its own.
"""

import json
import logging
import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime

from aiohttp.http import HttpProcessingError

from tokenway_pipeline.base.ids import new_id
from tokenway_pipeline.base.tenants import Tenant
from tokenway_pipeline.traffic.usage import Usage

# Has a line for each finished request.
REQUEST_LOGGER = "tokenway.requests"
# What a record's `extra` may hold, besides `usage`, whose items a text line has too.
_FIELDS = ("request_id", "trace_id", "route", "status", "seconds")
_ESCAPES = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)]}
_ESCAPES |= {0x0A: "\\n", 0x0D: "\\r", 0x2028: "\\u2028", 0x2029: "\\u2029"}

REQUEST_ID_HEADER = "X-Request-Id"
_is_safe = re.compile(r"[A-Za-z0-9._:/+=@-]{1,128}").fullmatch


class _OneLineFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        for name, value in getattr(record, "usage", {}).items():
            is_word = isinstance(value, str) and _is_safe(value)
            line += f" {name}={value if is_word else json.dumps(value, separators=(',', ':'))}"
        if request_id := getattr(record, "request_id", None):
            line += f" [{request_id}]"
        return line.translate(_ESCAPES)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        line = {
            "timestamp": time.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name in _FIELDS if (value := getattr(record, name, None))},
            **getattr(record, "usage", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure_logging(level: str, *, as_json: bool) -> None:
    handler = logging.StreamHandler()
    text = _OneLineFormatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_JsonFormatter() if as_json else text)
    level = "WARNING" if level.lower() == "warn" else level.upper()
    for name in ("tokenway", "tokenway_pipeline"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(level)
    # Text is read by people, whom a line for each request would flood.
    logging.getLogger(REQUEST_LOGGER).setLevel(level if as_json or level == "DEBUG" else "ERROR")
    logging.getLogger("aiohttp.server").addFilter(_without_request_bytes)
    if as_json:  # So that the libraries' lines are JSON too.
        logging.lastResort = handler
        logging.captureWarnings(True)
        logging.getLogger("py.warnings").handlers = [handler]
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its C core writes text of its own.


def _without_request_bytes(record: logging.LogRecord) -> bool:
    """aiohttp quotes the line that it could not parse, which can hold a key or a prompt."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        record.msg, record.args = "a request is not valid HTTP: %s", (type(error).__name__,)
        record.exc_info = None
    return True


def describe_usage(tenant: Tenant, usage: Usage) -> dict[str, object]:
    """For a finished request's line. What it does not have is left out."""
    fields: dict[str, object] = {"tenant": tenant.owner}
    if usage.model:
        fields["model"] = usage.model
    if not usage.attempts:
        return fields
    last = [worker.url for worker in usage.attempts[-1]]
    fields |= zip(("worker", "prefill_worker"), reversed(last), strict=False)
    if len(usage.attempts) > 1:
        fields["attempts"] = len(usage.attempts)
        urls = dict.fromkeys(worker.url for workers in usage.attempts for worker in workers)
        if others := [url for url in urls if url not in last]:
            fields["other_workers"] = others
    estimate = usage.uncounted_prompt_tokens()
    fields["prompt_tokens"] = usage.prompt_tokens or estimate
    fields["cached_tokens"] = usage.cached_tokens
    fields["completion_tokens"] = usage.completion_tokens
    if estimate:
        fields["tokens_are_estimated"] = True
    if usage.first_token_seconds is not None:
        fields["first_token_seconds"] = round(usage.first_token_seconds, 6)
    return fields


def request_id(headers: Mapping[str, str]) -> str:
    """The client's own, where it can stand in a header and a log line as it is."""
    given = headers.get(REQUEST_ID_HEADER)
    return given if given and _is_safe(given) else new_id()
