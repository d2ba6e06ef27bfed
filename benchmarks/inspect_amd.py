"""What can be seen of the default AMD solutions without a GPU, from their compiled code and the simulator.

  regs, KiB, scratch   registers of a lane, LDS of a block, and bytes of scratch of a lane
  waves                that fit a SIMD
  matrix ... scalar    instructions in one iteration of the inner loop, on a tile that is on no edge
  v/mfma               vector instructions for each 32x32x8 product's worth of matrix work
  banks                LDS cycles of the operand reads, over the fewest possible: 1.00 is free of conflicts

FLASH_CK_AMD_COMPILER chooses between hiprtc and clang.
"""

import argparse
import ctypes
import itertools
import os
from collections.abc import Sequence
from unittest import mock

import torch

import flash_ck
from benchmarks import disassembly
from flash_ck.backends import kernels
from flash_ck.rtc import Binary, Problem, Solution
from flash_ck.rtc.toolchain import compilers, simulator
from flash_ck.rtc.toolchain.targets import find_target

TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
_COLUMNS = ("regs", "KiB", "scratch", "waves", *disassembly.KINDS, "v/mfma", "banks")
_SIMDS = 4  # that share their LDS: a compute unit on CDNA, a workgroup processor on RDNA
_LARGE_REGISTER_FILES = ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")


def waves_per_simd(solution: Solution, binary: Binary) -> float:
    """Whole blocks, as far as registers and LDS allow."""
    target = find_target(solution.target)
    if target.wave_size == 64:
        registers, granule, most, lds_kib = 512, 8, 8, target.shared_kib
    else:
        registers, granule = (1536, 24) if target.arch in _LARGE_REGISTER_FILES else (1024, 16)
        most, lds_kib = 16, 128
    block_waves = solution.threads // target.wave_size
    by_registers = min(registers // granule // -(-binary.registers // granule), most) * _SIMDS // block_waves
    return min(by_registers, lds_kib * 1024 // binary.shared_bytes) * block_waves / _SIMDS


def bank_cycles(solution: Solution) -> float:
    """Runs one tile of the solution in the simulator."""
    problem, totals = solution.problem, (ctypes.c_ulong * 2)()
    shapes = [(1, tokens, 1, problem.head_dim) for tokens in (solution.tile_queries, *[solution.tile_keys] * 2)]
    q, k, v = (torch.randn(shape, dtype=torch.bfloat16, requires_grad=problem.op == "bwd") for shape in shapes)
    count_banks = simulator.runtime().flash_ck_count_banks

    def chooser(solutions: list[Solution]) -> Solution:
        return next((other for other in solutions if other.name == solution.name), solutions[0])

    with mock.patch.dict(os.environ, FLASH_CK_CPU_BACKEND=f"sim:{solution.target}"), kernels.force(chooser):
        count_banks(True, totals)
        out = flash_ck.flash_attn_func(q, k, v)
        if problem.op == "bwd":
            count_banks(True, totals)
            out.backward(out.detach())
        count_banks(False, totals)
    return float(totals[1] / totals[0])


def inspect(solution: Solution) -> dict[str, float]:
    binary = solution.compile()
    loop = disassembly.inner_loop(disassembly.disassemble(binary.code))
    mix = disassembly.mix(loop)
    return {
        "regs": binary.registers,
        "KiB": -(-binary.shared_bytes // 1024),
        "scratch": binary.scratch_bytes,
        "waves": waves_per_simd(solution, binary),
        **{kind: mix[kind] for kind in disassembly.KINDS},
        "v/mfma": mix["vector"] / (disassembly.matrix_flops(loop) / (2 * 32 * 32 * 8)),
        "banks": bank_cycles(solution),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.inspect_amd", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("targets", nargs="*", default=TARGETS, help="default: %(default)s")
    add("-d", "--head-dims", nargs="+", type=int, default=(64, 128, 256), metavar="D")
    add("-p", "--passes", nargs="+", choices=("fwd", "bwd", "decode"), default=("fwd", "bwd", "decode"))
    add("--all", action="store_true", help="every solution, and not only the default")
    options = parser.parse_args(arguments)

    for target in options.targets:
        print(f"\n{target}, bf16, compiled by {compilers.compiler_for(find_target(target).arch).name}")
        print(" " * 11, *(f"{column:>7}" for column in _COLUMNS))
        for name, head_dim in itertools.product(options.passes, options.head_dims):
            op, queries = ("fwd", 1) if name == "decode" else (name, 4096)
            solutions = Problem(op=op, dtype="bfloat16", head_dim=head_dim, seqlen_q=queries).solutions(target)
            for solution in solutions if options.all else solutions[:1]:
                figures = inspect(solution)
                cells = (f"{figures[c]:7.2f}" if c in ("v/mfma", "banks") else f"{figures[c]:7g}" for c in _COLUMNS)
                print(f"{name:6} d{head_dim:<3}", *cells, "", solution.name.removeprefix("portable "), flush=True)


if __name__ == "__main__":
    main()
