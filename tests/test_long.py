"""Long sums of terms that share a sign. What a sum drops adds up there, where in data of zero mean it cancels."""

import pytest
import torch

import flash_ck
from tests.support import layouts
from tests.support.verify import verify

KINDS = ["bfloat16", "float16", "fp8 cache", "fp8"]


def of_kind(backend, kind, tensors):
    if kind == "fp8" and backend.arch in ("gfx90a", "gfx1100", "gfx1201", "sm_80", "sm_86", "sm_87"):
        pytest.skip("the target has no fp8 products")
    dtypes = {"fp8 cache": [torch.bfloat16, backend.fp8, backend.fp8], "fp8": [backend.fp8] * 3}
    return [x.to(dtype) for x, dtype in zip(tensors, dtypes.get(kind) or [getattr(torch, kind)] * 3, strict=True)]


def shifted(backend, *shape):
    q, k, v = backend.qkv(*shape, dtype=torch.float32)
    return q / 2 + 0.25, k / 2 + 0.25, v / 2 + 2


@pytest.mark.parametrize("kind", [*KINDS[:3], pytest.param("fp8", marks=pytest.mark.core)])
@pytest.mark.parametrize("queries", [2, pytest.param(300, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("d", [64, *(pytest.param(d, marks=pytest.mark.gpu) for d in (128, 256))])
def test_many_keys(backend, kind, queries, d):
    tensors = of_kind(backend, kind, shifted(backend, 1, queries, 2**17 if backend.is_gpu else 2**12, 1, 1, d))
    verify(backend, *tensors, layouts.cached, train=(), num_splits=1)


def test_fp8_sums_of_mma_sync(backend, monkeypatch):
    if backend.name != "sim:gfx942":
        pytest.skip("it chooses its own target, once")
    monkeypatch.setenv("FLASH_CK_CPU_BACKEND", "sim:sm_89")
    verify(backend, *of_kind(backend, "fp8", shifted(backend, 1, 2, 2**12, 1)), train=(), num_splits=1)


@pytest.mark.gpu(gib=8)
@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("lengths", [(2**17, 200), (200, 2**17)], ids=["dk and dv", "dq"])
def test_long_gradients(backend, kind, lengths):
    tensors = of_kind(backend, kind, shifted(backend, 1, *lengths, 1, 1, 128))
    verify(backend, *tensors, dout=(backend.randn(*tensors[0].shape, dtype=tensors[0].dtype) / 2 + 2) / 16)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_mean_of_ones_is_one_in_every_row(backend, kind):
    q, k, v = backend.qkv(1, 2**17, 2**17, 2, 2, 128)
    out = flash_ck.flash_attn_func(*of_kind(backend, kind, (q, k, torch.ones_like(v))), causal=True)
    # Rounding a few weights to fp8 moves their mean, so the first rows are left out.
    assert (out[:, 1024:] - 1).abs().max() <= 2 * torch.finfo(torch.bfloat16).eps
