"""What can be seen of the default AMD solutions without a GPU. No figure here is measured.

  regs, KiB, scratch   registers of a lane, LDS of a block, and bytes of scratch of a lane
  waves                that fit a SIMD
  matrix ... scalar    instructions in one lap of the inner loop, on a tile that is on no edge
  work                 that lap's matrix work, over what the mathematics needs
  reads, writes        simulated LDS cycles of the tiles, over the fewest possible: 1.00 is free of bank conflicts
  busy %, TFLOP/s      modelled, for CDNA: the share of the time that the matrix pipes work, and the speed it suggests
  B/cycle              modelled: what a compute unit loads

FLASH_CK_AMD_COMPILER chooses between hiprtc and clang.
"""

import argparse
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from benchmarks.amd import banks, instructions, loops, model
from flash_ck.rtc import Binary, Problem, Solution
from flash_ck.rtc.toolchain import compilers
from flash_ck.rtc.toolchain.targets import find_target

TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
_MLA = {"op": "splitkv", "seqlen_q": 1, "page_size": 64, "head_dim": 576, "value_dim": 512, "shared_values": True}
PASSES: dict[str, dict[str, Any]] = {
    "fwd": {"op": "fwd", "seqlen_q": 8192},
    "bwd": {"op": "bwd", "seqlen_q": 8192},
    "decode": {"op": "splitkv", "seqlen_q": 1, "packed_heads": 8, "page_size": 16},
    "mla16": _MLA | {"packed_heads": 16},
    "mla128": _MLA | {"packed_heads": 128},
}
FEATURES: dict[str, dict[str, Any]] = {
    "plain": {},
    "dropout": {"dropout": True},
    "alibi": {"alibi": True},
    "bias": {"bias_dtype": "bfloat16"},
}
_MIX = ("matrix", "vector", "lds", "memory", "scalar")
_COLUMNS = {
    **dict.fromkeys(("regs", "KiB", "scratch", "waves", *_MIX), "g"),
    **dict.fromkeys(("work", "reads", "writes"), ".2f"),
    **{"busy %": ".1f", "TFLOP/s": ".0f", "B/cycle": ".1f"},
}
_LARGE_REGISTER_FILES = ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")


def solutions(target: str, name: str, head_dim: int, feature: str = "plain") -> list[Solution]:
    given: dict[str, Any] = {"head_dim": head_dim, **PASSES[name], **FEATURES[feature]}
    return Problem(dtype="bfloat16", seqlen_k=8192, **given).solutions(target)


def _block_waves(solution: Solution) -> int:
    return solution.threads // find_target(solution.target).wave_size


def _resident_blocks(solution: Solution, binary: Binary) -> int:
    """As far as registers and LDS allow, on the SIMDs that share their LDS: a workgroup processor on RDNA."""
    target = find_target(solution.target)
    if target.wave_size == 64:
        registers, granule, most, lds_kib = 512, 8, 8, target.shared_kib
    else:
        registers, granule = (1536, 24) if target.arch in _LARGE_REGISTER_FILES else (1024, 16)
        most, lds_kib = 16, 128
    waves = min(registers // granule // -(-binary.registers // granule), most) * model.SIMDS
    return min(waves // _block_waves(solution), lds_kib * 1024 // binary.shared_bytes)


def _needed_flops(solution: Solution) -> float:
    """Of one wave on one tile: two products forward, and five backward."""
    products = 5 if solution.problem.op == "bwd" else 2
    scores = solution.tile_queries * solution.tile_keys / _block_waves(solution)
    return 2 * products * scores * solution.problem.head_dim


def inspect(solution: Solution, constants: Mapping[str, int] = {}) -> dict[str, float | None]:
    """All but the bank conflicts. `constants` replace the model's own."""
    binary = solution.compile()
    halves = loops.programs(instructions.disassemble(binary.code))
    mix = Counter("matrix" if x.kind == "matrix" else x.port for x in halves[0].loop)
    waves, blocks = _block_waves(solution), _resident_blocks(solution, binary)
    figures: dict[str, float | None] = {
        "regs": binary.registers,
        "KiB": -(-binary.shared_bytes // 1024),
        "scratch": binary.scratch_bytes,
        "waves": blocks * waves / model.SIMDS,
        **{kind: mix[kind] for kind in _MIX},
    }
    decodes = solution.problem.op == "splitkv"
    if not decodes:
        figures["work"] = halves[0].total("matrix") / _needed_flops(solution)
    if chip := model.CHIPS.get(solution.target):
        modelled = model.run(replace(chip, **constants), halves, waves, blocks)
        figures["busy %"] = 100 * modelled.busy
        figures |= {"B/cycle": modelled.loaded} if decodes else {"TFLOP/s": modelled.tflops}
    return figures


def _constant(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if name not in (names := [field.name for field in fields(model.Chip)]) or not value.isdecimal() or not int(value):
        raise argparse.ArgumentTypeError(f"give a positive integer for one of {', '.join(names)}; got {text!r}")
    return name, int(value)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.inspect_amd", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("targets", nargs="*", default=TARGETS, help="default: %(default)s")
    add("-d", "--head-dims", nargs="+", type=int, default=(64, 128, 256), metavar="D")
    add("-p", "--passes", nargs="+", choices=PASSES, default=("fwd", "bwd", "decode"))
    add("-f", "--features", nargs="+", choices=FEATURES, default=["plain"])
    add("--portable", action="store_true", help="only that pipeline's solutions")
    add("--all", action="store_true", help="every solution, and not only the default")
    add("--set", action="append", type=_constant, default=[], metavar="NAME=N", help="changes a constant of the model")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    for target in options.targets:
        print(f"\n{target}, bf16, compiled by {compilers.compiler_for(find_target(target).arch).name}")
        print(" " * 19, *(f"{column:>7}" for column in _COLUMNS))
        cases = itertools.product(options.passes, options.head_dims, options.features)
        for name, head_dim, feature in dict.fromkeys((n, PASSES[n].get("head_dim", d), f) for n, d, f in cases):
            if "page_size" in PASSES[name] and feature == "dropout":
                continue
            found = solutions(target, name, head_dim, feature)
            found = [solution for solution in found if solution.pipeline == "portable" or not options.portable]
            for solution in found if options.all else found[:1]:
                figures = inspect(solution, dict(options.set))
                if feature == "plain":
                    figures |= asdict(banks.conflicts(solution))
                cells = ("" if figures.get(c) is None else format(figures[c], form) for c, form in _COLUMNS.items())
                print(
                    f"{name:6} d{head_dim:<3} {feature:7}", *(f"{x:>7}" for x in cells), "", solution.name, flush=True
                )


if __name__ == "__main__":
    main()
