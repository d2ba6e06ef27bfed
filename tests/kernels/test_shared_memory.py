"""Every solution that is offered fits its target's shared memory. The host compiler gives the sizes, all at once."""

import ctypes
import itertools
import re

import pytest

from flash_ck.rtc import Problem
from flash_ck.rtc.toolchain import simulator
from flash_ck.rtc.toolchain.targets import find_target
from tests.kernels.sample import AMD_TARGETS, spread
from tests.toolchains import require_host_compiler

# The widest head dims of each tier, and those below them whose rows are padded differently.
DIMS = ((64, 64), (128, 128), (192, 128), (192, 192), (224, 224), (256, 256), (512, 512), (576, 512))
TANGENTS = dict.fromkeys(("q_tangent", "k_tangent", "v_tangent"), True)
LAYOUTS = (
    {"op": "fwd"},
    {"op": "fwd", "column_major_values": True},
    {"op": "fwd", "cache_dtype": "float8_e4m3fn"},
    {"op": "fwd", "dtype": "fp8"},
    {"op": "fwd", "shared_values": True},
    {"op": "fwd", "shared_values": True, "dtype": "fp8"},
    {"op": "bwd", "deterministic": True},
    {"op": "bwd", "_short": True},
    {"op": "jvp", **TANGENTS},
    {"op": "fwd", "dtype": "float32"},
    {"op": "bwd", "dtype": "float32"},
    {"op": "jvp", "dtype": "float32", **TANGENTS},
)


def shared_bytes(solutions, target):
    parts = [
        re.search(r"(#include.*?\n).*?(struct Config .*\n};\n).*flash_ck::(\w+)<", solution.source(), re.S).groups()
        for solution in solutions
    ]
    source = "".join(
        f"{include}namespace flash_ck::n{i} {{ {config} constexpr int kBytes = sizeof({kernel}<Config>::Shared); }}\n"
        for i, (include, config, kernel) in enumerate(parts)
    )
    sizes = ", ".join(f"flash_ck::n{i}::kBytes" for i in range(len(parts)))
    source += f'extern "C" {{ __attribute__((visibility("default"))) int sizes[] = {{{sizes}}}; }}\n'
    return list((ctypes.c_int * len(parts)).in_dll(ctypes.CDLL(simulator.build_kernel(source, target)), "sizes"))


# sm_89 stands for sm_86 and sm_120, which have its tables and its 99 KiB; sm_80 for those that have more.
@pytest.mark.parametrize("name", spread(["sm_89", "sm_90a", "sm_80", *AMD_TARGETS], default=2, ci=8))
def test_every_solution_fits(name):
    require_host_compiler()
    target, solutions = find_target(name), []
    for (head_dim, value_dim), layout in itertools.product(DIMS, LAYOUTS):
        op, dtype = layout["op"], layout.get("dtype", "bfloat16")
        narrow = "column_major_values" in layout or op == "jvp" or (op, dtype) == ("bwd", "float32")
        if head_dim > (256 if narrow else 512 if op == "bwd" else 576):
            continue
        if dtype := target.fp8 if dtype == "fp8" else dtype:
            solutions += Problem(**layout | {"dtype": dtype}, head_dim=head_dim, value_dim=value_dim).solutions(name)
    sizes = zip(solutions, shared_bytes(solutions, target), strict=True)
    assert not [(size, each.name, each.problem) for each, size in sizes if not 0 < size <= target.shared_kib * 1024]
