"""Some tiles fill the register file, and whether they still fit depends on the features and on the compiler.

Scratch in the inner loop costs far more than a smaller tile. So such a kernel is built, and passed over if it spills.
"""

import itertools
from typing import Any

from flash_ck.rtc.solution import Solution
from flash_ck.rtc.toolchain import waiting
from flash_ck.rtc.toolchain.compilers import CompilerNotFound

Ranked = list[Solution[Any]]


def put_last(ranked: Ranked) -> Ranked:
    spilling = list(itertools.takewhile(_spills, ranked))
    return ranked[len(spilling) :] + spilling


def possible_firsts(ranked: Ranked) -> Ranked:
    """Those that `put_last` may build or choose. This compiles nothing."""
    return ranked[: len(list(itertools.takewhile(_may_spill, ranked))) + 1]


def _may_spill(solution: Solution[Any]) -> bool:
    return solution.problem.bytes_held >= solution._tiling.may_spill_from


def _spills(solution: Solution[Any]) -> bool:
    if not _may_spill(solution):
        return False
    try:
        (binary,) = waiting.build_all(
            [solution._kernel], lambda _: solution.compile(), solution.target, solution._purpose
        )
    except CompilerNotFound:
        return False
    return binary.scratch_bytes > 0
