"""One running Embed call. SGLang's and vLLM's replies have the same fields."""

from collections.abc import Callable, Sequence
from typing import Protocol

from google.protobuf.message import DecodeError

from tokenway.backends.grpc_shared.call import GrpcCall
from tokenway.backends.transports.interface import Transport
from tokenway_pipeline.engine import EngineListener, EngineRequest, Finish
from tokenway_pipeline.errors import WorkerError


class EmbedReply(Protocol):
    @property
    def embedding(self) -> Sequence[float]: ...

    @property
    def prompt_tokens(self) -> int: ...


class EmbedCall(GrpcCall):
    __slots__ = ("_parse", "_prompt_tokens")

    def __init__(
        self,
        request: EngineRequest,
        listener: EngineListener,
        transport: Transport,
        send_abort: Callable[[str], None],
        method: str,
        encoded: bytes,
        parse: Callable[[bytes], EmbedReply],
    ) -> None:
        super().__init__(request.id, listener, send_abort)
        self._parse = parse
        self._prompt_tokens = len(request.prompt_ids)
        self._stream = transport.open(method, encoded, self, request.trace)

    def on_message(self, message: bytes) -> None:
        if not self._open:
            return
        try:
            reply = self._parse(message)
        except DecodeError:
            self._reject_message()
            return
        self._open = False
        # SGLang swaps a prompt that it gives up on for one token, and sends that token's vector.
        if reply.prompt_tokens not in (0, self._prompt_tokens):
            counts = f"{reply.prompt_tokens} of the input's {self._prompt_tokens} tokens"
            self._listener.on_error(WorkerError(502, f"the worker read {counts}"))
        elif not reply.embedding:
            self._listener.on_error(WorkerError(502, "the worker sent an empty embedding"))
        else:
            self._listener.on_finish(Finish("length", embedding=reply.embedding[:]))
