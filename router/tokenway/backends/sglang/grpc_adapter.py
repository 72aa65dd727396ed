"""A worker that speaks `SglangScheduler`."""

import asyncio
from typing import Any

from google.protobuf.json_format import MessageToDict
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tokenway.backends.adapter import Description, positive, sampling_defaults
from tokenway.backends.grpc.smg_adapter import SmgAdapter
from tokenway.backends.sglang import settings
from tokenway.backends.sglang.grpc_call import SERVICE, GenerateCall
from tokenway.backends.sglang.grpc_extension import read_announcement
from tokenway.backends.sglang.grpc_requests import encode_embed_request
from tokenway.backends.sglang.settings import launched_loras
from tokenway_pipeline.base.errors import WorkerError
from tokenway_pipeline.fleet import Profile
from tokenway_pipeline.fleet.features import Feature
from tokenway_pipeline.ports.engine import EngineCall, EngineListener, EngineRequest, RequestKind

_TOKENIZER_FEATURES = frozenset({Feature.CONSTRAINT, Feature.MIN_TOKENS})


class SglangGrpcAdapter(SmgAdapter):
    service = SERVICE
    messages = pb
    metric_prefix = "sglang"
    _is_extended = False

    def generate(self, request: EngineRequest, listener: EngineListener) -> EngineCall:
        if request.embeds:
            return self._embed(request, listener, encode_embed_request(request))
        streams = self._channel.streams
        return GenerateCall(request, listener, streams, self._send_abort, self._is_extended)

    async def describe(self, known: Description | None) -> Description:
        info: pb.GetModelInfoResponse = await self._ask("GetModelInfo")
        args = await self._server_args()
        announced = read_announcement(info.SerializeToString())
        self._is_extended = announced is not None
        max_prompt = positive(info.max_req_input_len)
        has_tokenizer = not args.get("skip_tokenizer_init")
        # SGLang gives a chat the model's defaults, /generate the operator's preferred values, and a
        # completion neither. It reports the first with the second written over them.
        merged = sampling_defaults(info.default_sampling_params_json)
        preferred = sampling_defaults(info.preferred_sampling_params)
        uses_files = args.get("sampling_defaults") != "openai"
        return Description(
            model_name=info.served_model_name or info.model_path,
            model_path=info.model_path,
            tokenizer_path=info.tokenizer_path or info.model_path,
            is_generation=info.is_generation,
            vocab_size=positive(info.vocab_size),
            sampling_defaults={
                RequestKind.CHAT: {n: merged[n] for n in merged if n not in preferred},
                RequestKind.NATIVE: preferred,
            },
            chat_defaults_in_files=settings.MODEL_DEFAULTS.intersection(preferred)
            if uses_files
            else (),
            role=settings.role(args),
            http_port=positive(args.get("engine_http_port")),
            profile=Profile(
                features=(announced or frozenset())
                | {Feature.SGLANG}
                | (
                    _TOKENIZER_FEATURES | settings.grammar_features(args)
                    if has_tokenizer
                    else frozenset()
                ),
                weight_version=info.weight_version or "default",
                eos_ids=frozenset(info.eos_token_ids),
                takes_stops=settings.takes_stops(args),
                context_length=settings.context_length(
                    args, max_prompt, positive(info.max_context_length)
                ),
                max_prompt_length=max_prompt,
                bootstrap_port=positive(args.get("disaggregation_bootstrap_port")),
                dp_size=settings.dp_ranks(args),
                cache_tokens=settings.cache_tokens(args),
                prefill_batch=positive(args.get("chunked_prefill_size")),
                max_running=settings.max_running(args),
                highest_priority_first=settings.highest_priority_first(args),
                loras=await self._loras(args) if settings.takes_loras(args) else None,
            ),
        )

    async def _server_args(self) -> dict[str, Any]:
        """These can hold secrets. Only single figures leave this class."""
        try:
            info: pb.GetServerInfoResponse = await self._ask("GetServerInfo")
        except WorkerError as error:
            if error.status in (503, 504):  # Out of reach, which is not the same as having none.
                raise
            return {}
        scalars = ("number_value", "string_value", "bool_value")
        lora_paths = info.server_args.fields.get("lora_paths")
        return {
            "max_total_num_tokens": info.max_total_num_tokens,
            "lora_paths": lora_paths and MessageToDict(lora_paths),
        } | {
            name: getattr(value, kind)
            for name, value in info.server_args.fields.items()
            if (kind := value.WhichOneof("kind")) in scalars
        }

    async def _loras(self, args: dict[str, Any]) -> dict[str, str]:
        # A servicer without this call cannot load an adapter later either.
        if not await self._channel.implements(SERVICE + "ListLoadedLoRAAdapters"):
            return launched_loras(args["lora_paths"])
        loaded = (await self._ask("ListLoadedLoRAAdapters")).loaded_adapters
        return {adapter.lora_name: adapter.lora_id for adapter in loaded}

    def _send_abort(self, request_id: str) -> asyncio.Task[Any]:
        return self._channel.send(SERVICE + "Abort", pb.AbortRequest(request_id=request_id))
