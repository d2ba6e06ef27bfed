"""Bank conflicts in LDS, as the simulator counts them."""

import ctypes
import os
from dataclasses import dataclass
from unittest import mock

import torch

import flash_ck
from flash_ck.backends import kernels
from flash_ck.rtc import Solution
from flash_ck.rtc.toolchain import simulator


@dataclass(frozen=True)
class Conflicts:
    """The cycles that a kernel's tiles take, over the fewest possible: 1 is free of conflicts."""

    reads: float
    writes: float


def conflicts(solution: Solution) -> Conflicts:
    """Runs one block of a bf16 solution without features, for one tile."""
    problem, totals = solution.problem, (ctypes.c_ulong * 4)()
    shapes = [(1, tokens, 1, problem.head_dim) for tokens in (solution.tile_queries, *[solution.tile_keys] * 2)]
    q, k, v = (torch.randn(shape, dtype=torch.bfloat16, requires_grad=problem.op == "bwd") for shape in shapes)
    v = (k if problem.shared_values else v)[..., : problem.value_dim]
    count_banks = simulator.runtime().flash_ck_count_banks

    def chooser(solutions: list[Solution]) -> Solution:
        if (solutions[0].problem.op == "bwd") != (problem.op == "bwd"):
            return solutions[0]
        return next(other for other in solutions if other.name == solution.name)

    with mock.patch.dict(os.environ, FLASH_CK_CPU_BACKEND=f"sim:{solution.target}"), kernels.force(chooser):
        count_banks(True, totals)
        out = flash_ck.flash_attn_func(q, k, v)
        if problem.op == "bwd":
            count_banks(True, totals)
            out.backward(out.detach())
        count_banks(False, totals)
    read_phases, read_cycles, write_phases, write_cycles = totals
    return Conflicts(read_cycles / read_phases, write_cycles / write_phases if write_phases else 1)
