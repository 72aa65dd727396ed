"""What a worker says about itself."""

import json
import time
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tokenway.workers.load import Load
from tokenway.workers.settings import WorkerSettings
from tokenway.workers.worker import Worker

_VERSION = f"tokenway-{version('tokenway')}"


def model_info(worker: Worker) -> pb.GetModelInfoResponse:
    card, settings = worker.engine.card, worker.settings
    defaults = card.sampling_defaults
    return pb.GetModelInfoResponse(
        model_path=settings.model_path,
        tokenizer_path=settings.tokenizer_path or settings.model_path,
        served_model_name=settings.served_model_name or settings.model_path,
        weight_version=settings.weight_version,
        is_generation=True,
        max_context_length=card.context_length,
        max_req_input_len=card.max_prompt_length,
        vocab_size=card.vocab_size,
        eos_token_ids=card.eos_ids,
        bos_token_id=card.config.get("bos_token_id"),
        pad_token_id=card.config.get("pad_token_id"),
        model_type=card.config.get("model_type"),
        architectures=card.config.get("architectures"),
        default_sampling_params_json=json.dumps(defaults) if defaults else "",
    )


def server_info(worker: Worker, start_time: float) -> pb.GetServerInfoResponse:
    info = pb.GetServerInfoResponse(
        active_requests=len(worker.running),
        uptime_seconds=time.time() - start_time,
        sglang_version=_VERSION,
        server_type="grpc",
        max_total_num_tokens=worker.engine.token_capacity,
    )
    info.start_time.FromSeconds(int(start_time))
    info.server_args.update(_server_args(worker.settings))
    info.scheduler_info.update(
        {
            "max_total_num_tokens": worker.engine.token_capacity,
            "max_req_input_len": worker.engine.card.max_prompt_length,
        }
    )
    return info


def loads(load: Load) -> pb.GetLoadsResponse:
    usage = min(load.used_tokens / load.token_capacity, 1.0)
    rank = pb.SchedulerLoad(
        num_running_reqs=load.running,
        num_waiting_reqs=load.waiting,
        num_total_reqs=load.running + load.waiting,
        num_waiting_uncached_tokens=load.waiting_uncached_tokens,
        num_used_tokens=load.used_tokens,
        max_total_num_tokens=load.token_capacity,
        token_usage=usage,
        gen_throughput=load.tokens_per_second,
        cache_hit_rate=load.cache_hit_rate,
    )
    return pb.GetLoadsResponse(
        timestamp=datetime.now(UTC).isoformat(),
        version=_VERSION,
        dp_rank_count=1,
        loads=[rank],
        aggregate=pb.AggregateMetrics(
            total_running_reqs=load.running,
            total_waiting_reqs=load.waiting,
            total_reqs=rank.num_total_reqs,
            avg_token_usage=usage,
            avg_throughput=load.tokens_per_second,
        ),
    )


def _server_args(settings: WorkerSettings) -> dict[str, str | float | None]:
    return asdict(settings) | {
        "tokenizer_path": settings.tokenizer_path or settings.model_path,
        "served_model_name": settings.served_model_name or settings.model_path,
        "tp_size": 1,
        "dp_size": 1,
    }
