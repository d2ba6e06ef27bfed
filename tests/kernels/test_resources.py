"""The real compilers build the default solutions within each target's registers and shared memory."""

import itertools
import re
import subprocess

import pytest

from flash_ck.rtc import Binary, Problem, Solution
from flash_ck.rtc.pipelines import helpers
from flash_ck.rtc.toolchain.build import compile_kernel
from flash_ck.rtc.toolchain.targets import find_target
from tests.kernels.hoists import unsafe_hoists
from tests.kernels.sample import AMD_TARGETS, IN_CI, spread
from tests.toolchains import require_compiler, require_program, use_amd_compiler

MODS = """struct Mods : NoMods {
  static constexpr bool kScore = true, kMask = true;
  static DEVICE Dual score(float x, int, int head, int query, int key, const Captured*) {
    return {fast_tanh(x) + head * (query - key), 1 - fast_tanh(x) * fast_tanh(x)};
  }
  static DEVICE bool visible(int, int, int query, int key, const Captured*) { return (query ^ key) % 3; }
};"""
HEAVIEST = {
    "softcap": True,
    "alibi": True,
    "dropout": True,
    "bias_dtype": "float32",
    "mask_dtype": "int64",
    "aligned_bias": False,
    "aligned_mask": False,
}
TANGENTS = dict.fromkeys(("q_tangent", "k_tangent", "v_tangent"), True)
FP8_CACHE = {"cache_dtype": "float8_e4m3fn", "descale": True, "page_size": 16, "packed_heads": 4}

FEATURES = {
    "fwd": {"op": "fwd"},
    "bwd": {"op": "bwd"},
    "fwd-heaviest": {"op": "fwd", **HEAVIEST, "sink_dtype": "float32"},
    "bwd-heaviest": {"op": "bwd", **HEAVIEST, "bias_gradient": "summed", "deterministic": True},
    "fwd-capped": {"op": "fwd", "dtype": "float16", "softcap": True, "alibi": True},
    "bwd-light": {"op": "bwd", "dtype": "float16", "softcap": True, "alibi": True, "dropout": True},
    "bwd-ordered": {"op": "bwd", "alibi": True, "deterministic": True, "split_heads": True},
    "fwd-bias": {"op": "fwd", "bias_dtype": "bfloat16", "mask_dtype": "bool", "seqlen_q": 40},
    "bwd-bias": {"op": "bwd", "bias_dtype": "bfloat16", "bias_gradient": "stored"},
    "fwd-shared-bias": {"op": "fwd", "bias_dtype": "bfloat16", "_blocked_bias": True},
    "bwd-shared-bias": {"op": "bwd", "bias_dtype": "bfloat16", "_blocked_bias": True, "bias_gradient": "summed"},
    "fwd-mods": {"op": "fwd", "mods": MODS},
    "bwd-mods": {"op": "bwd", "mods": MODS},
    "fwd-listed": {"op": "fwd", "mask_dtype": "bool", "_listed": True},
    "bwd-listed": {"op": "bwd", "mask_dtype": "bool", "_listed": True},
    "fwd-column-major": {"op": "fwd", "column_major_values": True},
    "fwd-fp8-cache": {"op": "fwd", **FP8_CACHE},
    "decode": {"op": "splitkv", "seqlen_q": 1, "page_size": 16, "packed_heads": 4},
    "decode-fp8-cache": {"op": "splitkv", "seqlen_q": 1, **FP8_CACHE},
    "decode-pieces": {"op": "splitkv", "seqlen_q": 1, "page_size": 16, "key_load_bytes": 8, "value_load_bytes": 2},
    "fwd-fp8": {"op": "fwd", "dtype": "fp8", "descale": True},
    "fwd-fp32": {"op": "fwd", "dtype": "float32"},
    "bwd-fp32": {"op": "bwd", "dtype": "float32", "tf32": True},
    "jvp": {"op": "jvp", **TANGENTS},
    "jvp-bias": {"op": "jvp", **TANGENTS, "softcap": True, "bias_dtype": "bfloat16", "bias_tangent": True},
}
DIMS = ((128, 128), (64, 64), (256, 256), (96, 96), (128, 128), (48, 16), (192, 128))


def default_solution(target, feature, dims):
    fields = {"dtype": "bfloat16", "head_dim": dims[0], "value_dim": dims[1], **FEATURES[feature]}
    if fields["dtype"] == "fp8":
        fields["dtype"] = find_target(target).fp8
    return Problem(**fields).solutions(target)[0]


def cases(targets):
    """Every feature on every target that has it, at alternating head dims."""
    pairs = [(t, f) for f in FEATURES for t in targets if f != "fwd-fp8" or find_target(t).fp8]
    return [(*pair, dims) for pair, dims in zip(pairs, itertools.cycle(DIMS))]


def amd_cases(compiler):
    # hipRTC 6.3, which CI has, is older than gfx950.
    targets = [target for target in AMD_TARGETS if (compiler, target) != ("hiprtc", "gfx950")]
    tightest = [("gfx942", "fwd-heaviest", (128, 128))]
    return [(compiler, *case) for case in dict.fromkeys([*spread(cases(targets), default=11, ci=41), *tightest])]


def disassembly(target, folder):
    """Of a backward kernel."""
    objdump = require_program("llvm-objdump-22", "llvm-objdump")
    (folder / "kernel").write_bytes(default_solution(target, "bwd", (64, 64)).compile().code)
    return subprocess.run([objdump, "-d", folder / "kernel"], capture_output=True, text=True, check=True).stdout


def name(value):
    return "x".join(map(str, value)) if isinstance(value, tuple) else None


@pytest.mark.parametrize(("compiler", "target", "feature", "dims"), amd_cases("clang") + amd_cases("hiprtc"), ids=name)
def test_amd_kernels_need_no_scratch(monkeypatch, compiler, target, feature, dims):
    use_amd_compiler(monkeypatch, compiler, target)
    solution = default_solution(target, feature, dims)
    binary = solution.compile()
    assert binary.shared_bytes <= find_target(target).shared_kib * 1024
    if solution.problem.op != "bwd" or max(dims) <= 128:
        assert binary.scratch_bytes == 0


@pytest.mark.parametrize(("most_keys", "first"), [(256, "cdna 32x256"), (128, "cdna 32x128"), (0, "portable 32x128")])
def test_a_tile_that_spills_is_passed_over_and_still_offered(monkeypatch, most_keys, first):
    def compile(solution):
        return Binary(b"", 512, 1024, scratch_bytes=8 * (solution.tile_keys > most_keys), log="")

    monkeypatch.setattr(Solution, "compile", compile)
    problem = Problem(op="bwd", dtype="bfloat16", head_dim=128, seqlen_q=4096)
    names = [solution.name for solution in problem.solutions("gfx950")]
    assert names[0].startswith(first) and sum(name.startswith("cdna") for name in names) == 3


@pytest.mark.parametrize("compiler", ["clang", "hiprtc"])
@pytest.mark.parametrize("target", spread(["gfx90a", "gfx942", "gfx1100", "gfx1201"], default=1, ci=4))
def test_amd_adds_to_dq_in_hardware(monkeypatch, tmp_path, compiler, target):
    use_amd_compiler(monkeypatch, compiler, target)
    assert set(re.findall(r"\w+_atomic_\w+", disassembly(target, tmp_path))) == {"global_atomic_add_f32"}


@pytest.mark.parametrize("compiler", ["clang", "hiprtc"])
def test_gfx11_has_no_dual_instructions(monkeypatch, tmp_path, compiler):
    """Some pairs of them read a stale value there."""
    use_amd_compiler(monkeypatch, compiler, "gfx1100")
    gfx11, gfx12 = (disassembly(target, tmp_path) for target in ("gfx1100", "gfx1201"))
    assert "v_wmma_" in gfx11 and "v_dual_" not in gfx11 and "v_dual_" in gfx12


def small_kernels(target):
    append = helpers.append(
        dtype="bfloat16",
        cache_dtype="float8_e4m3fn",
        head_dim=128,
        value_dim=128,
        angle_dtype="float32",
        rotary_dim=64,
        interleaved=False,
    )
    prepare, _, finish = default_solution(target, "bwd", (128, 128)).kernels
    others = helpers.combine("bfloat16", 128), helpers.random_bytes(), helpers.block_scores("bfloat16", 16)
    sums = helpers.fill_scores("float64"), helpers.sum_scores("bfloat16"), helpers.sink_gradient("bfloat16")
    return prepare, finish, append, *others, *sums, helpers.order_offsets(), helpers.refine_delta()


@pytest.mark.parametrize("target", spread(AMD_TARGETS, default=1, ci=5))
def test_amd_helper_kernels_need_no_scratch(target):
    require_compiler(target)
    for kernel in small_kernels(target):
        assert compile_kernel(kernel.source, target).scratch_bytes == 0, kernel.name


@pytest.mark.parametrize("target", spread(["gfx942", "gfx1201"], default=1, ci=2))
def test_llvm_hoists_nothing_unsafely(target):
    require_compiler(target)
    main = (default_solution(*case)._kernel for case in spread(cases([target]), default=1, ci=6))
    for kernel in (*small_kernels(target), *main):
        assert not unsafe_hoists(kernel.source, target), kernel.name


def test_an_unsafe_hoist_is_found():
    """Should this fail, the compiler has been mended or the search has gone blind."""
    source = '#include "arch/workarounds.h"\n#define unhoisted\n' + helpers.combine("bfloat16", 64).source
    assert unsafe_hoists(source, "gfx942")


@pytest.mark.parametrize(
    ("target", "feature", "dims"),
    [
        *spread(cases(["sm_90a"]), default=3, ci=16),
        *spread(cases(["sm_80"]), default=2, ci=6),
        ("sm_90a", "bwd", (192, 128)),
        ("sm_90a", "jvp", (128, 128)),
        ("sm_90a", "bwd-ordered", (72, 72)),
        *(("sm_86", feature, (256, 256)) for feature in (["bwd", "fwd"] if IN_CI else ["bwd"])),
    ],
    ids=name,
)
def test_nvidia_kernels_fit_and_overlap(target, feature, dims):
    require_compiler(target)
    binary = default_solution(target, feature, dims).compile()
    assert 0 < binary.shared_bytes <= find_target(target).shared_kib * 1024
    assert "serialized" not in binary.log  # ptxas's word for wgmma that lost its overlap


@pytest.mark.parametrize(("feature", "dim"), spread(itertools.product(["bwd", "fwd"], [64, 128, 256]), default=2, ci=6))
def test_plain_hopper_kernels_need_no_scratch(feature, dim):
    """A small change to one role can cost them all their uniform registers, and this is how that shows."""
    require_compiler("sm_90a")
    assert default_solution("sm_90a", feature, (dim, dim)).compile().scratch_bytes == 0


MLA = {"head_dim": 576, "value_dim": 512, "shared_values": True, "packed_heads": 128, "seqlen_q": 1}
WIDE = {
    "512": {"head_dim": 512},
    "mla": MLA | {"page_size": 64},
    "sparse": MLA | {"indexed": True},
    "scaled": MLA | {"indexed": True, "scaled_rows": True, "cache_dtype": "float8_e4m3fn"},
}


@pytest.mark.parametrize(("kind", "target"), spread(itertools.product(WIDE, ["sm_90a", "gfx942"]), default=3, ci=8))
def test_wide_forward_kernels_need_no_scratch(kind, target):
    require_compiler(target)
    binary = Problem(op="fwd", dtype="bfloat16", **WIDE[kind]).solutions(target)[0].compile()
    assert binary.scratch_bytes == 0 and "serialized" not in binary.log
