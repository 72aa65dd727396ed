"""What a worker reports about its setup and its load, over either protocol."""

import time
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, TypedDict

from tokenway_worker.core.worker import Worker
from tokenway_worker.errors import RefusalError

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


_MIN_THROUGHPUT_WINDOW_SECONDS = 0.1


class Load(TypedDict):
    """The names are the same in both of SGLang's protocols."""

    dp_rank: int
    num_running_reqs: int
    num_waiting_reqs: int
    num_waiting_uncached_tokens: int
    num_used_tokens: int
    max_total_num_tokens: int
    token_usage: float
    gen_throughput: float
    cache_hit_rate: float


class LoadMeter:
    def __init__(self, worker: Worker) -> None:
        self._ranks = [_RankMeter(worker, rank) for rank in range(worker.engine.dp_size)]

    def read(self, only_rank: int | None = None) -> list[Load]:
        if only_rank is None:
            return [rank.read() for rank in self._ranks]
        if not 0 <= only_rank < len(self._ranks):
            raise RefusalError("dp_rank", f"the ranks are 0 to {len(self._ranks) - 1}")
        return [self._ranks[only_rank].read()]


class _RankMeter:
    """Throughput is measured from one reading to the next, and the hit rate since the start."""

    def __init__(self, worker: Worker, rank: int) -> None:
        self._worker = worker
        self._rank = rank
        self._window_start = time.monotonic()
        self._tokens_before_window = 0
        self._tokens_per_second = 0.0

    def read(self) -> Load:
        worker, totals = self._worker, self._worker.totals[self._rank]
        own = {g: run.sequence for g, run in worker.running.items() if g.rank == self._rank}
        running = [generation for generation in own if generation.prefilled]
        waiting = [sequence for generation, sequence in own.items() if not generation.prefilled]
        used = sum(len(g.job.prompt) + len(g.output.ids) for g in running)
        self._update_throughput(totals.ended_output + sum(len(g.output.ids) for g in running))
        return Load(
            dp_rank=self._rank,
            num_running_reqs=len(running),
            num_waiting_reqs=len(waiting),
            num_waiting_uncached_tokens=sum(sequence.uncached_tokens() for sequence in waiting),
            num_used_tokens=used,
            max_total_num_tokens=worker.engine.token_capacity,
            token_usage=min(used / worker.engine.token_capacity, 1.0),
            gen_throughput=0.0 if worker.settings.hide_throughput else self._tokens_per_second,
            cache_hit_rate=totals.cached / max(totals.prompt, 1),
        )

    def _update_throughput(self, tokens: int) -> None:
        now = time.monotonic()
        if (elapsed := now - self._window_start) >= _MIN_THROUGHPUT_WINDOW_SECONDS:
            self._tokens_per_second = (tokens - self._tokens_before_window) / elapsed
            self._window_start, self._tokens_before_window = now, tokens
