"""What the AMD tables were tuned for, by the figures of benchmarks.inspect_amd."""

import pytest

from benchmarks import inspect_amd
from flash_ck.rtc import Problem
from tests.kernels.sample import AMD_TARGETS, spread
from tests.toolchains import require_host_compiler, require_program, use_amd_compiler


def default_solution(target, op, head_dim, **fields):
    return Problem(op=op, dtype="bfloat16", head_dim=head_dim, **fields).solutions(target)[0]


@pytest.mark.parametrize("compiler", ["clang", "hiprtc"])
def test_the_main_forward_kernel_is_lean(monkeypatch, compiler):
    use_amd_compiler(monkeypatch, compiler, "gfx942")
    require_program("llvm-objdump-22", "llvm-objdump")
    require_host_compiler()
    solution = default_solution("gfx942", "fwd", 128)
    figures = inspect_amd.inspect(solution)
    lane_scores = solution.tile_queries * solution.tile_keys // solution.threads
    assert figures["matrix"] == 2 * lane_scores  # the loop that was found is a whole tile's
    assert figures["waves"] >= 2
    assert 3 * lane_scores < figures["vector"] <= 6 * figures["matrix"]
    assert figures["banks"] == 1


CASES = [
    (t, op, d, sq) for op, sq in (("fwd", 1), ("fwd", 4096), ("bwd", 4096)) for d in (128, 64) for t in AMD_TARGETS
]


@pytest.mark.parametrize(("target", "op", "head_dim", "queries"), spread(CASES, default=2, ci=11))
def test_operand_reads_have_no_bank_conflicts(target, op, head_dim, queries):
    require_host_compiler()
    assert inspect_amd.bank_cycles(default_solution(target, op, head_dim, seqlen_q=queries)) == 1
