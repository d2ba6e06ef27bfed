"""The public compile API."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flash_ck import rtc
from tests.toolchains import require_compiler

EXAMPLE = Path(__file__).parents[2] / "examples" / "without_torch.py"


def problem(**changes):
    return rtc.Problem(**{"op": "fwd", "dtype": torch.bfloat16, "head_dim": 128, **changes})


def test_a_dtype_may_be_its_name():
    assert problem(bias_dtype=torch.float32) == problem(dtype="bfloat16", bias_dtype="float32", value_dim=128)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"op": "sideways"}, "op"),
        ({"dtype": torch.float64}, "dtype"),
        ({"q_tangent": True}, "jvp"),
        ({"op": "jvp", "page_size": 16}, "pages"),
        ({"head_dim": 584}, "head_dim"),
        ({"value_dim": 20}, "value_dim"),
        ({"cache_dtype": torch.float16}, "cache_dtype"),
        ({"mask_dtype": torch.float16}, "mask_dtype"),
        ({"packed_heads": 4, "dropout": True}, "packed_heads"),
        ({"op": "bwd", "page_size": 16}, "page_size"),
        ({"op": "bwd", "bias_gradient": "summed"}, "bias_dtype"),
    ],
)
def test_a_bad_problem_is_refused_by_name(changes, named):
    with pytest.raises(ValueError, match=named):
        problem(**changes)


def test_refusals_give_reasons():
    paged = problem(page_size=12)
    assert {solution.pipeline for solution in paged.solutions("sm_90a")} == {"portable"}
    assert any("pages of a multiple of 8" in why for why in paged.refusals("sm_90a").values())
    assert not {solution.name for solution in paged.solutions("sm_90a")} & set(paged.refusals("sm_90a"))
    with pytest.raises(ValueError, match="float8_e4m3fnuz"):
        problem(dtype=torch.float8_e4m3fn).solutions("gfx942")


def test_lengths_order_the_solutions_and_never_enter_the_source():
    decode, train = (problem(seqlen_q=length).solutions("gfx942") for length in (1, 8192))
    assert decode[0].tile_queries < train[0].tile_queries
    assert {solution.source() for solution in decode} == {solution.source() for solution in train}


@pytest.mark.parametrize(("target", "op"), [("gfx942", "bwd"), ("sm_90", "fwd")])
def test_a_solution_describes_its_launches(target, op):
    solution = problem(op=op, head_dim=64, causal=True).solutions(target)[0]
    require_compiler(solution.target)
    binary, main = solution.compile(), solution.kernels[op == "bwd"]
    assert binary.code.startswith(b"\x7fELF") and main.name.encode() in binary.code and main.source == solution.source()
    assert binary.registers > 0 and binary.shared_bytes > 0 and binary.scratch_bytes == 0

    sizes = rtc.Sizes(batch=3, heads=4, kv_heads=2, queries=5 * solution.tile_queries, keys=solution.tile_keys + 1)
    assert solution.blocks(sizes) == ((60, 12, 60) if op == "bwd" else (60,))
    assert set(solution.workspaces(sizes)) == ({"statistics", "dq_sums"} if op == "bwd" else set())
    assert {*solution.workspaces(sizes), *solution.tensor_boxes} <= set(main.parameters)

    packed = main.pack({"scale": 0.25, "q.data": 2**40})
    assert len(packed) == main.parameter_bytes
    for name, expected in (("scale", 0.25), ("q.data", 2**40), ("window_left", -1), ("softcap", 0)):
        assert struct.unpack_from(main.parameters[name].format, packed, main.parameters[name].offset) == (expected,)
    with pytest.raises(ValueError, match="no parameter 'sclae'"):
        main.pack({"sclae": 1.0})


def example(*arguments):
    result = subprocess.run([sys.executable, EXAMPLE, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_export_needs_no_gpu(tmp_path):
    require_compiler("gfx942")
    example("export", "gfx942", tmp_path)
    assert json.loads((tmp_path / "kernel.json").read_text())["name"].encode() in (tmp_path / "kernel.bin").read_bytes()


@pytest.mark.gpu
def test_launch_without_torch(tmp_path):
    from flash_ck.backends import kernels

    example("export", kernels.for_gpu(0).arch, tmp_path)
    assert "torch imported: False" in example("launch", tmp_path)


def test_it_compiles_where_torch_is_absent():
    require_compiler("gfx942")
    program = """
import sys
sys.modules["torch"] = None
from flash_ck import rtc
print(len(rtc.Problem(op="fwd", dtype="float16", head_dim=64).solutions("gfx942")[0].kernels[0].compile("gfx942").code))
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) > 1000
