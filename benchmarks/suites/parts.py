"""What a suite is made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from benchmarks.workloads import Workload

DIRECTIONS = ("fwd", "bwd")
INSTALLED = ("aiter", "flash_attn")  # peers that come apart from PyTorch, and run on AMD


@dataclass(frozen=True)
class Case:
    name: str
    workload: Workload
    contenders: Sequence[str]
    directions: Sequence[str] = DIRECTIONS


@dataclass(frozen=True)
class Comparison:
    """`subject` over the best of `baselines` that ran, in the cases whose names match. A speed is work per second."""

    title: str
    cases: str  # a regular expression
    subject: str
    baselines: Sequence[str]
    metric: Literal["speed", "time", "memory"] = "speed"
    worst: bool = False  # of the cases, rather than their geometric mean


@dataclass(frozen=True)
class Suite:
    cases: Sequence[Case]
    comparisons: Sequence[Comparison]
