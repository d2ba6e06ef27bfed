"""What the AMD tables were tuned for, by the figures of benchmarks.inspect_amd, and the model behind those."""

from dataclasses import replace

import pytest

from benchmarks import inspect_amd
from benchmarks.amd import banks, loops, model
from benchmarks.amd.instructions import decode
from benchmarks.amd.loops import Program
from tests.kernels.sample import AMD_TARGETS, spread
from tests.toolchains import require_host_compiler, require_program, use_amd_compiler

MFMA, ADD = "v_mfma_f32_32x32x8_bf16 v[0:15], v[16:17], v[18:19], v[0:15]", "v_add_f32 v20, v20, v21"
READ, WAIT = "ds_read_b128 v[16:19], v22", "s_waitcnt lgkmcnt(0)"


def modelled(*loop, waves=4, **constants):
    program = Program([], [decode(text) for text in loop])
    return model.run(replace(model.CHIPS["gfx942"], **constants), (program, program), waves, blocks=1)


@pytest.mark.parametrize(
    ("loop", "cycles"),
    [
        ([MFMA, *[ADD] * 7], 32),  # seven fit in a product's shadow
        ([MFMA, *[ADD] * 15], 64),
        ([MFMA, "v_exp_f32 v20, v20", *[ADD] * 7], 48),
        ([MFMA, "v_pk_add_f32 v[20:21], v[20:21], v[22:23]"], 48),
    ],
)
def test_the_model_overlaps_vector_work_as_far_as_it_fits(loop, cycles):
    assert modelled(*loop).busy == pytest.approx(32 / cycles, abs=0.01)


def test_the_model_hides_a_latency_only_behind_other_work():
    exposed, hidden = (modelled(READ, WAIT, *[MFMA] * 8), modelled(READ, *[MFMA] * 8, WAIT))
    assert exposed.busy < 0.85 and exposed.shares["LDS wait"] > 0.1 and hidden.busy == pytest.approx(1)
    assert modelled(READ, WAIT, *[MFMA] * 8, waves=8).busy > exposed.busy + 0.1


def test_the_model_loads_what_is_in_flight_in_each_latency():
    loop = ["global_load_dwordx4 v[24:27], v[22:23], off", "s_waitcnt vmcnt(0)", MFMA]
    assert modelled(*loop, memory_latency=2000).loaded == pytest.approx(4 * 1024 / 2000, rel=0.03)


def test_the_loop_skips_a_mask_and_keeps_a_load():
    skip, load = "s_cbranch_scc1", "global_load_dword v24, v[22:23], off"
    lines = [(skip, 2), ("s_barrier",), (MFMA,), (skip, 5), (ADD,), (skip, 7), (load,), (skip, 2), ("s_endpgm",)]
    early, late = loops.programs([decode(*line) for line in lines])
    assert [x.text for x in early.loop] == [MFMA, skip, skip, load, skip] and early.jumps == {1, 4}
    assert (len(early.entry), len(late.entry), late.loop) == (0, 1, early.loop)


# A few points under the figures of docs/hardware.md.
@pytest.mark.parametrize(
    ("target", "name", "busy"),
    spread(
        [("gfx942", "fwd", 86), ("gfx950", "bwd", 64), ("gfx950", "fwd", 90), ("gfx942", "bwd", 73)], default=1, ci=4
    ),
)
def test_cdna_loops_keep_the_matrix_pipes_busy_with_needed_work(monkeypatch, target, name, busy):
    require_program("clang-22")
    require_program("llvm-objdump-22", "llvm-objdump")
    use_amd_compiler(monkeypatch, "clang", target)
    figures = inspect_amd.inspect(inspect_amd.solutions(target, name, 128)[0])
    assert (figures["work"], figures["scratch"]) == (1, 0) and figures["busy %"] > busy


@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
def test_the_command_prints_a_row(capsys, monkeypatch, target):
    require_program("llvm-objdump-22", "llvm-objdump")
    use_amd_compiler(monkeypatch, "clang", target)
    inspect_amd.main([target, "-d", "64", "-p", "fwd", "-f", "alibi", "--set", "lds_latency=128", "--portable"])
    *_, header, row = capsys.readouterr().out.splitlines()

    def cell(column):
        end = header.index(column) + len(column)
        return row[end - 7 : end].strip()

    assert cell("work") == "1.00" and bool(cell("busy %")) == (target == "gfx942") and " portable " in row


CASES = [(t, name, d) for name in inspect_amd.PASSES for d in (128, 64) for t in AMD_TARGETS]


@pytest.mark.parametrize(("target", "name", "head_dim"), spread(CASES, default=2, ci=11))
def test_tiles_have_no_bank_conflicts(target, name, head_dim):
    require_host_compiler()
    found = banks.conflicts(inspect_amd.solutions(target, name, head_dim)[0])
    assert found.reads == 1 and (found.writes == 1 or not target.startswith("gfx9"))  # RDNA's writes still have some
