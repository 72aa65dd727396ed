"""Makes one call to many workers, and joins their answers."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from tokenway.fleet.member import Member
from tokenway_pipeline.base.errors import WorkerError

T = TypeVar("T")
# Each names a `worker` or a `process`, and gives its `error`.
Failures = list[dict[str, Any]]

logger = logging.getLogger(__name__)


async def ask_all(
    members: Iterable[Member],
    ask: Callable[[Member], Awaitable[T]],
    seconds: float = 10.0,
    *,
    only_alive: bool = False,
) -> tuple[dict[Member, T], Failures]:
    answers: dict[Member, T] = {}
    errors: dict[Member, str] = {}

    async def ask_one(member: Member) -> None:
        if only_alive and not member.worker.health.answers_probes:
            errors[member] = f"it is not routable: {member.problem}"
            return
        try:
            async with asyncio.timeout(seconds):
                answers[member] = await ask(member)
        except WorkerError as error:
            errors[member] = error.message
        except TimeoutError:
            errors[member] = f"it did not answer within {seconds:g} s"

    await asyncio.gather(*map(ask_one, members))
    return answers, [{"worker": m.worker.url, "error": error} for m, error in errors.items()]


def join_metrics(pages: Mapping[str, str]) -> bytes:
    """`pages` is by the worker's URL. Colons in names become underscores, as in sglang-router."""
    families: dict[str, Metric] = {}
    for url, page in pages.items():
        try:
            parsed = list(text_string_to_metric_families(page))
        except ValueError:
            logger.warning("%s: its metrics are not in Prometheus's text format", url)
            continue
        for family in parsed:
            name = family.name.replace(":", "_")
            joined = families.setdefault(name, Metric(name, family.documentation, family.type))
            for sample in family.samples:
                labels = {**sample.labels, "worker_addr": url}
                joined.add_sample(sample.name.replace(":", "_"), labels, sample.value)
    return generate_latest(_Fixed(families.values()))


class _Fixed(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families
