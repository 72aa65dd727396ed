"""Joins the workers' own metrics into one page, each sample labelled with its worker."""

import logging
from collections.abc import Iterable, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

logger = logging.getLogger(__name__)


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
