"""A worker that speaks `SglangScheduler`."""

import asyncio
import logging
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message
from grpc.aio import AioRpcError
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tokenway.backends import sglang_settings as settings
from tokenway.backends.adapter import Description
from tokenway.backends.grpc_errors import worker_error
from tokenway.backends.sglang_grpc.call import SERVICE, GenerateCall
from tokenway.backends.transports.choices import TRANSPORTS
from tokenway.backends.transports.endpoint import Endpoint
from tokenway.backends.transports.grpcio import GrpcioTransport
from tokenway_pipeline.engine import EngineCall, EngineListener, EngineRequest
from tokenway_pipeline.errors import WorkerError
from tokenway_pipeline.features import Feature
from tokenway_pipeline.fleet import Profile

logger = logging.getLogger(__name__)

Reply = TypeVar("Reply", bound=Message)
_CONTROL_SECONDS = 10.0


class SglangGrpcAdapter:
    def __init__(self, endpoint: Endpoint, transport: str) -> None:
        self._streams = TRANSPORTS[transport](endpoint)
        self._control = GrpcioTransport(endpoint)
        self._aborts: set[asyncio.Task[None]] = set()

    def generate(self, request: EngineRequest, listener: EngineListener) -> EngineCall:
        return GenerateCall(request, listener, self._streams, self._send_abort)

    async def describe(self) -> Description:
        info = await self._call("GetModelInfo", pb.GetModelInfoRequest(), pb.GetModelInfoResponse)
        args = await self._server_args()
        max_prompt = settings.positive(info.max_req_input_len)
        has_tokenizer = not args.get("skip_tokenizer_init")
        return Description(
            model_name=info.served_model_name or info.model_path,
            model_path=info.model_path,
            tokenizer_path=info.tokenizer_path or info.model_path,
            is_generation=info.is_generation,
            vocab_size=settings.positive(info.vocab_size),
            sampling_defaults=settings.sampling_defaults(info.default_sampling_params_json),
            role=settings.role(args),
            profile=Profile(
                features=frozenset([Feature.CONSTRAINT, Feature.MIN_TOKENS] * has_tokenizer),
                weight_version=info.weight_version or "default",
                eos_ids=frozenset(info.eos_token_ids),
                context_length=settings.context_length(
                    args, max_prompt, settings.positive(info.max_context_length)
                ),
                max_prompt_length=max_prompt,
                bootstrap_port=settings.positive(args.get("disaggregation_bootstrap_port")),
            ),
        )

    async def check_health(self, timeout: float) -> None:
        request = pb.HealthCheckRequest()
        answer = await self._call("HealthCheck", request, pb.HealthCheckResponse, timeout)
        if not answer.healthy:
            raise WorkerError(503, f"the worker says that it is unhealthy: {answer.message}")

    async def close(self) -> None:
        if self._aborts:
            await asyncio.wait(self._aborts, timeout=1)
        await self._streams.close()
        await self._control.close()

    async def _server_args(self) -> dict[str, Any]:
        """These can hold secrets. Only single figures leave this class."""
        try:
            request = pb.GetServerInfoRequest()
            info = await self._call("GetServerInfo", request, pb.GetServerInfoResponse)
        except WorkerError as error:
            if error.status in (503, 504):  # Out of reach, which is not the same as having none.
                raise
            return {}
        scalars = ("number_value", "string_value", "bool_value")
        return {
            name: getattr(value, kind)
            for name, value in info.server_args.fields.items()
            if (kind := value.WhichOneof("kind")) in scalars
        }

    def _send_abort(self, request_id: str) -> None:
        task = asyncio.create_task(self._abort(request_id))
        self._aborts.add(task)
        task.add_done_callback(self._aborts.discard)

    async def _abort(self, request_id: str) -> None:
        try:
            await self._call("Abort", pb.AbortRequest(request_id=request_id), pb.AbortResponse)
        except WorkerError as error:
            logger.debug("could not abort %s: %s", request_id, error)

    async def _call(
        self, method: str, request: Message, reply: type[Reply], timeout: float = _CONTROL_SECONDS
    ) -> Reply:
        try:
            answer = await self._control.call(
                SERVICE + method, request.SerializeToString(), timeout
            )
            return reply.FromString(answer)
        except AioRpcError as error:
            raise worker_error(error.code(), error.details() or "") from None
        except DecodeError:
            raise WorkerError(502, f"the worker's answer to {method} is malformed") from None
