"""The ways in which a request fails. Each becomes an error body in OpenAI's shape."""

from typing import Any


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

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            kind = "rate_limit_error"
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }


class FieldError(TokenwayError):
    """A field of the request is wrong, or cannot be honoured."""

    def __init__(self, field: str, cause: str, *, code: str | None = None) -> None:
        super().__init__(400, f"{field}: {cause}", param=field, code=code)


class NoWorkerError(TokenwayError):
    def __init__(self, message: str) -> None:
        super().__init__(503, message, code="no_worker_available")


class WorkerError(TokenwayError):
    """A worker refused the request (4xx), or failed to serve it (5xx)."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(
            status, message, code="worker_refused" if status < 500 else "worker_failed"
        )
