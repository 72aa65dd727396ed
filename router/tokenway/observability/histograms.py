"""Histograms that are counted on the event loop and turned into metrics at each scrape."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector


class Series:
    """The library's own takes two locks for each value, which one thread does not need."""

    __slots__ = ("_bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.total += value


class Histogram(Collector):
    def __init__(self, name: str, help: str, label: str, bounds: Sequence[float]) -> None:
        self._name, self._help, self._label = name, help, label
        self._bound_names = [*(str(float(bound)) for bound in bounds), "+Inf"]
        self.series: dict[str, Series] = defaultdict(lambda: Series(bounds))

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._help, labels=[self._label])
        for label, series in self.series.items():
            buckets = list(zip(self._bound_names, accumulate(series.counts), strict=True))
            family.add_metric([label], buckets, series.total)
        yield family
