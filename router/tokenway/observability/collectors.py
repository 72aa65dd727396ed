"""Counters and histograms that are plain numbers on the event loop, and metrics at each scrape.

The library's own take a lock for each value, which one thread does not need.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector


class Counter(Collector):
    """`counts` is by label value, or by a tuple of them. The `known` ones show from the start."""

    def __init__(self, name: str, help: str, *labels: str, known: Iterable[str] = ()) -> None:
        self._name, self._help, self._labels = name, help, labels
        self.counts: dict[object, int] = defaultdict(int, dict.fromkeys(known, 0))

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._help, labels=self._labels)
        for key, count in self.counts.items():
            values = key if isinstance(key, tuple) else [key]
            family.add_metric([str(value) for value in values], count)
        yield family


class Series:
    __slots__ = ("_bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.total += value


class Histogram(Collector):
    """`series` is by the value of its label. Without a label, its one key is the empty string."""

    def __init__(self, name: str, help: str, label: str | None, bounds: Sequence[float]) -> None:
        self._name, self._help, self._labels = name, help, [label] if label else []
        self._bound_names = [*(str(float(bound)) for bound in bounds), "+Inf"]
        self.series: dict[str, Series] = defaultdict(lambda: Series(bounds))

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._help, labels=self._labels)
        for label, series in self.series.items():
            buckets = list(zip(self._bound_names, accumulate(series.counts), strict=True))
            family.add_metric([label], buckets, series.total)
        yield family
