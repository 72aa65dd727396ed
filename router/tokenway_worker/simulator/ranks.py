"""The data-parallel ranks: what each has for itself, and which one takes a request."""

from functools import partial
from itertools import cycle

from tokenway_worker.errors import RefusalError
from tokenway_worker.job import Job
from tokenway_worker.kv_events import KvEvents
from tokenway_worker.simulator.pacing import DecodeBatch, PrefillQueue
from tokenway_worker.simulator.prefix_cache import PrefixCache
from tokenway_worker.simulator.settings import SimulatorSettings


class Rank:
    def __init__(self, number: int, settings: SimulatorSettings, events: KvEvents | None) -> None:
        self.number = number
        publish = partial(events.publish, number) if events else None
        self.cache = PrefixCache(settings.page_size, settings.max_total_tokens, publish)
        self.prefill_queue = PrefillQueue()
        self.batch = DecodeBatch(settings.step_seconds)


class Ranks:
    def __init__(self, settings: SimulatorSettings, events: KvEvents | None) -> None:
        self.all = [Rank(number, settings, events) for number in range(settings.dp_size)]
        self._follow_room = settings.load_balance_method == "follow_bootstrap_room"
        self._in_turn = cycle(self.all)

    def pick(self, job: Job) -> Rank:
        if self._follow_room and job.bootstrap:
            rank = self.all[job.bootstrap.room % len(self.all)]
            if job.dp_rank not in (None, rank.number):
                # A real decode worker would look for the cache at the room's rank, in vain.
                raise RefusalError(
                    "bootstrap_room", f"belongs to rank {rank.number}, not to {job.dp_rank}"
                )
            return rank
        return next(self._in_turn) if job.dp_rank is None else self.all[job.dp_rank]
