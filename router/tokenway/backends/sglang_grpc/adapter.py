"""A worker that speaks `SglangScheduler`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from google.protobuf.json_format import MessageToDict
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tokenway.backends import sglang_settings as settings
from tokenway.backends.adapter import Description
from tokenway.backends.grpc_channel import GrpcChannel
from tokenway.backends.kv_events import follow_kv_events
from tokenway.backends.sglang_grpc.call import SERVICE, GenerateCall
from tokenway.backends.sglang_grpc.extension import read_announcement
from tokenway.backends.tokenizer_download import download_tokenizer
from tokenway_pipeline.engine import EngineCall, EngineListener, EngineRequest
from tokenway_pipeline.errors import WorkerError
from tokenway_pipeline.estimates.kv_events import KvBatch
from tokenway_pipeline.features import Feature
from tokenway_pipeline.fleet import Profile

_TOKENIZER_FEATURES = frozenset({Feature.CONSTRAINT, Feature.MIN_TOKENS})


class SglangGrpcAdapter:
    def __init__(self, channel: GrpcChannel) -> None:
        self._channel = channel
        self._is_extended = False

    async def is_spoken(self) -> bool:
        return await self._channel.implements(SERVICE + "GetModelInfo")

    def generate(self, request: EngineRequest, listener: EngineListener) -> EngineCall:
        streams = self._channel.streams
        return GenerateCall(request, listener, streams, self._send_abort, self._is_extended)

    async def describe(self, known: Description | None) -> Description:
        info = await self._channel.call(
            SERVICE + "GetModelInfo", pb.GetModelInfoRequest(), pb.GetModelInfoResponse
        )
        args = await self._server_args()
        announced = read_announcement(info.SerializeToString())
        self._is_extended = announced is not None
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
                features=(announced or frozenset())
                | (
                    _TOKENIZER_FEATURES | settings.grammar_features(args)
                    if has_tokenizer
                    else frozenset()
                ),
                weight_version=info.weight_version or "default",
                eos_ids=frozenset(info.eos_token_ids),
                context_length=settings.context_length(
                    args, max_prompt, settings.positive(info.max_context_length)
                ),
                max_prompt_length=max_prompt,
                bootstrap_port=settings.positive(args.get("disaggregation_bootstrap_port")),
                dp_size=settings.positive(args.get("dp_size")) or 1,
                cache_tokens=settings.cache_tokens(args),
                prefill_batch=settings.positive(args.get("chunked_prefill_size")),
            ),
        )

    async def check_health(self, timeout: float) -> None:
        await self._channel.check_health(SERVICE + "HealthCheck", pb.HealthCheckResponse, timeout)

    async def tokenizer_archive(self) -> bytes:
        return await download_tokenizer(self._channel.control, SERVICE + "GetTokenizer")

    async def flush_cache(self) -> None:
        request = common_pb2.FlushCacheRequest()
        answer = await self._channel.call(
            SERVICE + "FlushCache", request, common_pb2.FlushCacheResponse
        )
        if not answer.success:
            raise WorkerError(409, answer.message or "the worker did not flush its cache")

    async def loads(self) -> list[dict[str, Any]]:
        answer = await self._channel.call(
            SERVICE + "GetLoads", pb.GetLoadsRequest(), pb.GetLoadsResponse
        )
        as_dict = partial(
            MessageToDict,
            preserving_proto_field_name=True,
            always_print_fields_with_no_presence=True,
        )
        return [as_dict(load) for load in answer.loads]

    async def follow_kv_events(self, on_batch: Callable[[KvBatch], None]) -> bool:
        return await follow_kv_events(
            self._channel.control, SERVICE + "SubscribeKvEvents", on_batch
        )

    async def metrics(self) -> str:
        """The protocol has no metrics call, so these are its load figures."""
        return "".join(
            f'sglang:{name}{{dp_rank="{load["dp_rank"]}"}} {value}\n'
            for load in await self.loads()
            for name, value in load.items()
            if name != "dp_rank" and isinstance(value, int | float)
        )

    async def abort_all(self) -> None:
        """The protocol has no such call. Each request has been aborted by its own id."""

    async def _server_args(self) -> dict[str, Any]:
        """These can hold secrets. Only single figures leave this class."""
        try:
            request = pb.GetServerInfoRequest()
            info = await self._channel.call(
                SERVICE + "GetServerInfo", request, pb.GetServerInfoResponse
            )
        except WorkerError as error:
            if error.status in (503, 504):  # Out of reach, which is not the same as having none.
                raise
            return {}
        scalars = ("number_value", "string_value", "bool_value")
        return {"max_total_num_tokens": info.max_total_num_tokens} | {
            name: getattr(value, kind)
            for name, value in info.server_args.fields.items()
            if (kind := value.WhichOneof("kind")) in scalars
        }

    def _send_abort(self, request_id: str) -> None:
        self._channel.send(SERVICE + "Abort", pb.AbortRequest(request_id=request_id))
