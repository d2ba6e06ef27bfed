"""Rows and comparisons, as ratios and as text."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.runner import Measurement, Row
from benchmarks.suites import DIRECTIONS, Comparison


@dataclass(frozen=True)
class Outcome:
    title: str
    direction: str
    label: str  # names only the baselines that ran
    cases: int
    ratio: float


def _cost(measured: Measurement, metric: str) -> float | None:
    return measured.peak_bytes if metric == "memory" else measured.seconds / measured.flops


def ratio(comparison: Comparison, row: Row) -> float | None:
    costs = {name: cost for name, measured in row.measured.items() if (cost := _cost(measured, comparison.metric))}
    baselines = [costs[name] for name in comparison.baselines if name in costs]
    if not re.search(comparison.cases, row.case) or comparison.subject not in costs or not baselines:
        return None
    relative_cost = costs[comparison.subject] / min(baselines)
    return 1 / relative_cost if comparison.metric == "speed" else relative_cost


def _label(comparison: Comparison, rows: Sequence[Row]) -> str:
    baselines = [name for name in comparison.baselines if any(name in row.measured for row in rows)]
    return (
        f"{comparison.subject}/{'|'.join(baselines)}{'' if comparison.metric == 'speed' else ' ' + comparison.metric}"
    )


def outcomes(comparisons: Sequence[Comparison], rows: Sequence[Row]) -> list[Outcome]:
    found = []
    for comparison in comparisons:
        for direction in DIRECTIONS:
            scored = [(row, value) for row in rows if row.direction == direction and (value := ratio(comparison, row))]
            if not scored:
                continue
            counted, ratios = zip(*scored, strict=True)
            worst = min if comparison.metric == "speed" else max
            value = worst(ratios) if comparison.worst else statistics.geometric_mean(ratios)
            found.append(Outcome(comparison.title, direction, _label(comparison, counted), len(ratios), value))
    return found


def format_row(row: Row, comparisons: Sequence[Comparison]) -> str:
    if not row.measured:
        return f"{row.case:<20} {row.direction}  nothing ran"
    first = next(iter(row.measured.values()))

    def figure(measured: Measurement) -> float:
        return (measured.cache_bytes / 1e9 if measured.cache_bytes else measured.flops / 1e12) / measured.seconds

    unit = "GB/s" if first.cache_bytes else "TFLOP/s"
    figures = " ".join(f"{name} {figure(measured):.0f}" for name, measured in row.measured.items())
    memory = f", {first.peak_bytes / 2**20:.0f} MiB" if first.peak_bytes else ""
    ratios = {_label(comparison, [row]): value for comparison in comparisons if (value := ratio(comparison, row))}
    compared = "".join(f"  {name} {value:.2f}" for name, value in ratios.items())
    return f"{row.case:<20} {row.direction}  {figures} {unit} ({first.seconds * 1e6:.0f} us{memory}){compared}"


def format_outcome(outcome: Outcome) -> str:
    cases = f"{outcome.title} ({outcome.cases})" if outcome.cases > 1 else outcome.title
    return f"  {cases:<33}{outcome.direction}  {outcome.label:<46} {outcome.ratio:.3f}"
