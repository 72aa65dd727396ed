"""How busy a worker is."""

import time
from dataclasses import dataclass

from tokenway.workers.worker import Worker

_MIN_THROUGHPUT_WINDOW_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class Load:
    running: int
    waiting: int
    waiting_uncached_tokens: int
    used_tokens: int
    token_capacity: int
    tokens_per_second: float
    cache_hit_rate: float


class LoadMeter:
    """Throughput is measured from one reading to the next, and the hit rate since the start."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._window_start = time.monotonic()
        self._tokens_before_window = 0
        self._tokens_per_second = 0.0

    def read(self) -> Load:
        worker = self._worker
        self._update_throughput()
        running = [generation for generation in worker.running if generation.prefilled]
        waiting = [run.sequence for g, run in worker.running.items() if not g.prefilled]
        return Load(
            running=len(running),
            waiting=len(waiting),
            waiting_uncached_tokens=sum(sequence.uncached_tokens() for sequence in waiting),
            used_tokens=sum(len(g.job.prompt) + len(g.output.ids) for g in running),
            token_capacity=worker.engine.token_capacity,
            tokens_per_second=self._tokens_per_second,
            cache_hit_rate=worker.cached_tokens / max(worker.prompt_tokens, 1),
        )

    def _update_throughput(self) -> None:
        now = time.monotonic()
        if (elapsed := now - self._window_start) >= _MIN_THROUGHPUT_WINDOW_SECONDS:
            tokens = self._worker.tokens_generated
            self._tokens_per_second = (tokens - self._tokens_before_window) / elapsed
            self._window_start, self._tokens_before_window = now, tokens
