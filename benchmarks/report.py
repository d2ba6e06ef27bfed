"""Rows and goals, as ratios and as text."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.runner import Measurement, Row
from benchmarks.suites import DIRECTIONS, Goal


@dataclass(frozen=True)
class Outcome:
    title: str
    direction: str
    comparison: str  # names only the baselines that ran
    cases: int
    ratio: float
    goal: float | None
    met: bool | None


def _cost(measured: Measurement, metric: str) -> float | None:
    return measured.peak_bytes if metric == "memory" else measured.seconds / measured.flops


def ratio(goal: Goal, row: Row) -> float | None:
    costs = {name: cost for name, measured in row.measured.items() if (cost := _cost(measured, goal.metric))}
    baselines = [costs[name] for name in goal.baselines if name in costs]
    if not re.search(goal.cases, row.case) or goal.subject not in costs or not baselines:
        return None
    relative_cost = costs[goal.subject] / min(baselines)
    return 1 / relative_cost if goal.metric == "speed" else relative_cost


def _comparison(goal: Goal, rows: Sequence[Row]) -> str:
    baselines = [name for name in goal.baselines if any(name in row.measured for row in rows)]
    return f"{goal.subject}/{'|'.join(baselines)}{'' if goal.metric == 'speed' else ' ' + goal.metric}"


def outcomes(goals: Sequence[Goal], rows: Sequence[Row]) -> list[Outcome]:
    found = []
    for goal in goals:
        for direction in DIRECTIONS:
            scored = [(row, value) for row in rows if row.direction == direction and (value := ratio(goal, row))]
            if not scored:
                continue
            counted, ratios = zip(*scored, strict=True)
            worst = min if goal.metric == "speed" else max
            value = worst(ratios) if goal.worst else statistics.geometric_mean(ratios)
            bound = getattr(goal, direction)
            met = None if bound is None else worst(value, bound) == bound
            found.append(Outcome(goal.title, direction, _comparison(goal, counted), len(ratios), value, bound, met))
    return found


def format_row(row: Row, goals: Sequence[Goal]) -> str:
    if not row.measured:
        return f"{row.case:<20} {row.direction}  nothing ran"
    first = next(iter(row.measured.values()))

    def figure(measured: Measurement) -> float:
        return (measured.cache_bytes / 1e9 if measured.cache_bytes else measured.flops / 1e12) / measured.seconds

    unit = "GB/s" if first.cache_bytes else "TFLOP/s"
    figures = " ".join(f"{name} {figure(measured):.0f}" for name, measured in row.measured.items())
    memory = f", {first.peak_bytes / 2**20:.0f} MiB" if first.peak_bytes else ""
    ratios = {_comparison(goal, [row]): value for goal in goals if (value := ratio(goal, row))}
    compared = "".join(f"  {name} {value:.2f}" for name, value in ratios.items())
    return f"{row.case:<20} {row.direction}  {figures} {unit} ({first.seconds * 1e6:.0f} us{memory}){compared}"


def format_outcome(outcome: Outcome) -> str:
    verdict = "" if outcome.goal is None else f"  goal {outcome.goal:.2f} {'met' if outcome.met else 'MISSED'}"
    cases = f"{outcome.title} ({outcome.cases})" if outcome.cases > 1 else outcome.title
    return f"  {cases:<26}{outcome.direction}  {outcome.comparison:<22}{outcome.ratio:.3f}{verdict}"
