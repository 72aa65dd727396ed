"""The latest calls to a worker, oldest first, for tests to look at."""

from collections import deque
from collections.abc import Mapping

from smg_grpc_proto.generated.sglang_scheduler_pb2 import GenerateRequest


class CallLog:
    def __init__(self, length: int) -> None:
        self.requests: deque[GenerateRequest] = deque(maxlen=length)
        self.bodies: deque[bytes] = deque(maxlen=length)
        self.headers: deque[Mapping[str, str | bytes]] = deque(maxlen=length)
        self.aborts: deque[str] = deque(maxlen=length)
