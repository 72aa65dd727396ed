"""How a worker fails to start, and how a request on it ends early."""

from grpc import StatusCode


class StartupError(Exception):
    """The worker cannot start. The message is one line, for the operator."""


class RequestError(Exception):
    """Ends one request with a status."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class RefusalError(RequestError):
    """The request has a field that this worker cannot honour."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(StatusCode.INVALID_ARGUMENT, f"{field}: {reason}")


class SimulatedTruncation(Exception):
    """Ends the stream as if all were well, but without its last message."""


class SimulatedCrash(Exception):
    """Ends the process, once the tokens so far have been written."""
