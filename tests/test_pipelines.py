"""Which kernels a call runs on: a fast path is never a narrower one."""

import pytest
import torch

import flash_ck
from tests.support import layouts
from tests.support.verify import verify

FEATURES = {
    "plain": lambda backend: {},
    "window": lambda backend: {"window_size": (70, 9)},
    "dropout": lambda backend: {"dropout_p": 0.2, "causal": True},
    "alibi": lambda backend: {"alibi_slopes": backend.rand(2) / 4, "causal": True},
    "softcap": lambda backend: {"softcap": 3.0, "causal": True},
    "bias": lambda backend: {"bias": backend.randn(1, 2, 260, 272), "causal": True},
    "mask": lambda backend: {"attn_mask": backend.rand(260, 272) < 0.6, "causal": True},
    "sink": lambda backend: {"learnable_sink": backend.rand(2), "causal": True},
    "deterministic": lambda backend: {"deterministic": True, "causal": True},
    "varlen": lambda backend: {
        "attend": layouts.varlen,
        "seqused_q": backend.index([260]),
        "seqused_k": backend.index([272]),
        "causal": True,
    },
}


def assert_pipeline(backend, feature, d):
    """Every case has grouped heads."""
    with backend.record() as launched:
        verify(backend, *backend.qkv(1, 260, 272, 2, 1, d), num_splits=1, **FEATURES[feature](backend))
    main = {(s.problem.op, s.pipeline) for s in launched if s.problem.op in ("fwd", "bwd")}
    is_cdna = backend.arch.startswith("gfx9") and backend.name != "gpu:portable"
    pipeline = "hopper" if backend.is_hopper else "cdna" if is_cdna else "portable"
    # There the portable backward pass is the faster one.
    backward = "portable" if is_cdna and (feature, d) == ("dropout", 64) else pipeline
    assert main == {("fwd", pipeline), ("bwd", backward)}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("d", [64, pytest.param(128, marks=pytest.mark.gpu)])
def test_each_feature_runs_on_the_best_pipeline(backend, feature, d):
    assert_pipeline(backend, feature, d)


@pytest.mark.core
@pytest.mark.parametrize("feature", ["window", "varlen"])
def test_each_target_runs_its_best_pipeline(backend, feature):
    assert_pipeline(backend, feature, 64)


def test_a_tensor_max_seqlen_selects_no_new_kernel(backend):
    q, k, v = (x[0].requires_grad_() for x in backend.qkv(1, 40, 40))
    cu_seqlens, steps = backend.index([0, 10, 40]), []
    for _ in range(3):
        with backend.record() as launched:
            longest = cu_seqlens.diff().max()
            out = flash_ck.flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, longest, longest, causal=True)
            out.backward(torch.ones_like(out))
        steps.append([solution.source() for solution in launched])
    assert steps[0] and steps[0] == steps[1] == steps[2]


@pytest.mark.parametrize("d", [160, 256])
def test_dq_that_is_added_during_the_next_step(use_backend, monkeypatch, d):
    """At 160, some waves have no part of it."""
    backend = use_backend("gpu" if torch.cuda.is_available() else "sim:sm_90a")
    monkeypatch.setenv("FLASH_CK_PIPELINE", "portable")
    with backend.record() as launched:
        verify(backend, *(x + 0.5 for x in backend.qkv(1, 140, 70, 2, 1, d)), causal=True)
    assert launched[-1]._tiling.spreads_dq or backend.arch != "sm_90a"
