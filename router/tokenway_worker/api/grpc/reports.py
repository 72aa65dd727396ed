"""What a worker says about itself, and the archive of its tokenizer's files."""

import hashlib
import io
import json
import time
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from zipfile import ZIP_DEFLATED, ZipFile

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.common_pb2 import GetTokenizerChunk

from tokenway.backends.sglang.settings import launch_id
from tokenway.fleet.hub import TOKENIZER_FILES
from tokenway_worker.api.grpc.extension import announce
from tokenway_worker.core import description
from tokenway_worker.core.description import Load
from tokenway_worker.core.worker import Worker


def model_info(worker: Worker) -> pb.GetModelInfoResponse:
    card = worker.engine.card
    preferred = card.preferred_sampling
    defaults = card.sampling_defaults | preferred
    info = pb.GetModelInfoResponse(
        **description.model_facts(worker),
        max_context_length=card.context_length,
        max_req_input_len=card.max_prompt_length,
        vocab_size=card.vocab_size,
        eos_token_ids=card.eos_ids,
        bos_token_id=card.config.get("bos_token_id"),
        pad_token_id=card.config.get("pad_token_id"),
        default_sampling_params_json=json.dumps(defaults) if defaults else "",
        preferred_sampling_params=json.dumps(preferred) if preferred else "",
    )
    if not worker.settings.stock_protocol:
        announce(info, worker.engine.abilities)
    return info


def server_info(worker: Worker) -> pb.GetServerInfoResponse:
    info = pb.GetServerInfoResponse(
        active_requests=len(worker.running),
        uptime_seconds=time.time() - worker.start_time,
        sglang_version=description.VERSION,
        server_type="grpc",
        max_total_num_tokens=worker.engine.token_capacity,
    )
    info.start_time.FromSeconds(int(worker.start_time))
    info.server_args.update(description.server_args(worker))
    info.scheduler_info.update(description.scheduler_info(worker))
    return info


def loras(worker: Worker) -> pb.ListLoadedLoRAAdaptersResponse:
    return pb.ListLoadedLoRAAdaptersResponse(
        loaded_adapters=[
            pb.LoadedLoRAAdapter(lora_id=launch_id(name, path), lora_name=name, lora_path=path)
            for name, path in worker.engine.card.loras.items()
        ]
    )


def loads(readings: list[Load]) -> pb.GetLoadsResponse:
    ranks = [
        pb.SchedulerLoad(**load, num_total_reqs=load["num_running_reqs"] + load["num_waiting_reqs"])
        for load in readings
    ]
    return pb.GetLoadsResponse(
        timestamp=datetime.now(UTC).isoformat(),
        version=description.VERSION,
        dp_rank_count=len(ranks),
        loads=ranks,
        aggregate=pb.AggregateMetrics(
            total_running_reqs=sum(rank.num_running_reqs for rank in ranks),
            total_waiting_reqs=sum(rank.num_waiting_reqs for rank in ranks),
            total_reqs=sum(rank.num_total_reqs for rank in ranks),
            avg_token_usage=fmean(rank.token_usage for rank in ranks),
            avg_throughput=fmean(rank.gen_throughput for rank in ranks),
        ),
    )


_CHUNK_BYTES = 64 << 10


def archive_chunks(folder: Path) -> list[GetTokenizerChunk]:
    buffer = io.BytesIO()
    with ZipFile(buffer, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        for pattern in TOKENIZER_FILES:
            for file in sorted(folder.glob(pattern)):
                archive.write(file, file.relative_to(folder))
    data = buffer.getvalue()
    chunks = [
        GetTokenizerChunk(data=data[start : start + _CHUNK_BYTES])
        for start in range(0, len(data), _CHUNK_BYTES)
    ]
    chunks[-1].sha256 = hashlib.sha256(data).hexdigest()
    return chunks
