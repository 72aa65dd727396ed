"""Puts the tables together, and lists what failed."""

from benchmark.report.cpu import cpu_tables
from benchmark.report.growth import growth_table
from benchmark.report.latency import capacity_sentence, large_reply_table, tail_tables
from benchmark.results import Results
from benchmark.routers import TOKENWAY


def markdown(results: Results) -> str:
    parts = [results.heading, *results.caveats]
    if results.cpu:
        parts += cpu_tables(results.cpu)
    if results.large_reply:
        parts.append(large_reply_table(results.large_reply))
    if results.capacity and TOKENWAY in results.capacity.runs:
        parts.append(capacity_sentence(results.capacity))
    if results.tail:
        parts += tail_tables(results.tail)
    if results.growth:
        parts.append(growth_table(results.growth))
    failures = (
        f"- `{row.name}`: {name} failed: `{' '.join(reason.replace('`', '').split())}`"
        for row in results.rows()
        for name, reason in row.failures.items()
    )
    return "\n\n".join(filter(None, [*parts, "\n".join(failures)]))
