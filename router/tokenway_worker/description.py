"""What a worker reports about its setup, over either protocol."""

from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from tokenway_worker.worker import Worker

VERSION = f"tokenway-{version('tokenway')}"


def names(worker: Worker) -> dict[str, Any]:
    settings = worker.settings
    return {
        "model_path": settings.model_path,
        "tokenizer_path": settings.tokenizer_path or settings.model_path,
        "served_model_name": settings.served_model_name or settings.model_path,
        "weight_version": worker.engine.server_args.get("weight_version", settings.weight_version),
    }


def model_facts(worker: Worker) -> dict[str, Any]:
    config = worker.engine.card.config
    return names(worker) | {
        "is_generation": worker.engine.card.is_generation,
        "model_type": config.get("model_type"),
        "architectures": config.get("architectures"),
    }


def server_args(worker: Worker) -> dict[str, Any]:
    engine = worker.engine
    fixed = {"api_key": None, "tp_size": 1, "dp_size": engine.dp_size}
    return asdict(worker.settings) | names(worker) | fixed | engine.server_args


def scheduler_info(worker: Worker) -> dict[str, int]:
    return {
        "max_total_num_tokens": worker.engine.token_capacity,
        "max_req_input_len": worker.engine.card.max_prompt_length,
    }
