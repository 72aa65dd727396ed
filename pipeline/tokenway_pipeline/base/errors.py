"""The ways in which a request fails. Its dialect writes the error body."""

import re
from collections.abc import Mapping

CONTEXT_EXCEEDED = "context_length_exceeded"  # On this code, an agent shortens its history.
# The engines' words for it. Only a worker knows how many tokens a prompt's images take.
_OVERFLOW = re.compile(r"(context|maximum model|maximum allowed) length|prompt is too long")


class TokenwayError(Exception):
    """A failure that the client is told about."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code


class FieldError(TokenwayError):
    """A field of the request is wrong, or cannot be honoured."""

    names_the_unknown = False  # whether an HTTP worker may know what the router does not

    def __init__(self, field: str, cause: str, *, code: str | None = None) -> None:
        super().__init__(400, f"{field}: {cause}", param=field, code=code)


class NoWorkerError(TokenwayError):
    def __init__(self, message: str) -> None:
        super().__init__(503, message, code="no_worker_available")


class OverloadError(TokenwayError):
    def __init__(self, message: str) -> None:
        super().__init__(429, message, code="overloaded")


class LimitError(TokenwayError):
    """A tenant has reached one of its limits, which `limit` names."""

    def __init__(self, message: str, limit: str, retry_seconds: int) -> None:
        super().__init__(429, message, code="rate_limit_exceeded")
        self.limit = limit
        self.retry_seconds = retry_seconds


class WorkerError(TokenwayError):
    """A worker refused the request (4xx), or failed to serve it (5xx)."""

    def __init__(self, status: int, message: str) -> None:
        code = "worker_refused" if status < 500 else "worker_failed"
        if status == 400 and _OVERFLOW.search(message):
            code = CONTEXT_EXCEEDED
        super().__init__(status, message, code=code)
        self.worker_urls: list[str] = []  # the ones to avoid in another try

    @property
    def is_transient(self) -> bool:
        """Whether another worker might do better."""
        return self.status in (408, 429, 500, 502, 503, 504)


class OwnFaultError(WorkerError):
    """A call to a worker failed through the router's own fault. It says nothing of the worker."""

    def __init__(self, cause: str) -> None:
        super().__init__(503, f"the router itself could not complete a call to a worker: {cause}")
        self.code, self.cause = "router_failed", cause


class StallError(WorkerError):
    def __init__(self, seconds: float) -> None:
        super().__init__(504, f"the worker sent nothing for {seconds:g} s")


class TooLargeError(WorkerError):
    """A message to or from a worker is over its protocol's limit, as it would be in another try."""

    def __init__(self, details: str, *, is_reply: bool) -> None:
        what = "the worker's reply" if is_reply else "the request to the worker"
        super().__init__(400, f"{what} is too large for one gRPC message ({details})")
        self.code = "message_too_large"
        self.is_reply = is_reply


class RemovedError(WorkerError):
    def __init__(self) -> None:
        super().__init__(503, "the worker was removed by force")


class EngineTimeoutError(WorkerError):
    """The engine's own time limit ended a request that was waiting there. The worker is well."""

    def __init__(self, message: str) -> None:
        super().__init__(504, message)
        self.waited = 0.0  # for a first token, with the tries before that ended like this


class RelayedError(WorkerError):
    """An HTTP worker's own error response, which the client gets as it is."""

    def __init__(self, status: int, content: bytes, headers: Mapping[str, str]) -> None:
        # The body stays out of the message, and so of the log: it can quote the prompt.
        super().__init__(status, f"the worker answered with status {status}")
        self.content = content
        self.headers = headers
