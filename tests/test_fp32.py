"""fp32 on the kernels: as exact as PyTorch's own, unless torch's matmul precision allows TF32."""

import contextlib
import functools
import math

import pytest
import torch

import flash_ck
from flash_ck.rtc import Problem
from tests.support import layouts, reference
from tests.support.verify import verify, verify_result

FP32 = torch.float32


def qkv(backend, *shape, **more):
    """With a mean, so that what is rounded one way adds up."""
    return [x + 0.5 for x in backend.qkv(*shape, dtype=FP32, **more)]


@contextlib.contextmanager
def precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def is_nvidia(backend):
    return backend.has_kernels and backend.arch.startswith("sm_")


@pytest.mark.core
def test_both_passes(backend):
    verify(backend, *qkv(backend, 1, 70, 150, 2, 1, d=36), causal=True, through_lse=True, num_splits=1)


def test_every_term_of_a_score(backend):
    q, k, v = qkv(backend, 2, 50, 90, 4, 2, d=72, dv=96)
    options = {
        "softcap": 6.0,
        "alibi_slopes": backend.rand(4) / 8,
        "bias": backend.randn(1, 4, 50, 90, dtype=FP32),
        "attn_mask": backend.rand(2, 1, 50, 90) < 0.8,
        "learnable_sink": backend.randn(4, dtype=FP32),
        "score_mod": lambda score, b, h, i, j: 3 * torch.tanh(score / 3),
    }
    verify(backend, q, k, v, dropout_p=0.2, window_size=(60, 9), **options)


def test_the_widest_backward_pass_on_packed_sequences(backend):
    lengths = {"seqused_q": backend.index([37, 0, 5]), "seqused_k": backend.index([40, 3, 21])}
    verify(backend, *qkv(backend, 3, 37, 40, 2, 1, d=256), layouts.varlen, deterministic=True, **lengths)


def test_the_widest_forward_pass(backend):
    verify(backend, *qkv(backend, 1, 70, 50, 1, d=512), train=(), causal=True, num_splits=1)


@pytest.mark.parametrize("cache", ["fp32", "fp8", "latent"])
def test_decoding(backend, cache):
    q, k, v = qkv(backend, 2, 1, 90, 4, 1, d=320 if cache == "latent" else 64)
    attend = layouts.aliased(layouts.paged) if cache == "latent" else layouts.paged
    k, v = (k.to(backend.fp8), v.to(backend.fp8)) if cache == "fp8" else (k, k[..., :256] if cache == "latent" else v)
    verify(backend, q, k, v, attend, train=(), seqused_k=backend.index([90, 17]), num_splits=2)


def test_append(backend):
    q, k, v = qkv(backend, 2, 1, 90, 4, 1)
    caches, lengths = [x.clone() for x in (k, v)], backend.index([89, 89])
    for x in caches:
        x[:, 89] = math.nan
    new = (k[:, 89:], v[:, 89:])
    out, lse = flash_ck.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=lengths, return_lse=True)
    assert torch.equal(caches[0], k) and torch.equal(caches[1], v)
    verify_result(backend, out, lse, q, k, v)


@pytest.mark.core
def test_a_long_sum_keeps_its_bits(backend):
    q, k, v = qkv(backend, 1, 70, 2**15 if backend.is_gpu else 2**11, 2, 1, d=36)
    verify(backend, q / 4, k, v + 3, train=(), num_splits=1)


@pytest.mark.core
def test_both_passes_make_the_same_huge_scores(backend):
    """Each query has one key. A last bit's difference between the passes would be a factor of e or more in dv."""
    q, k, v = qkv(backend, 1, 70, 150, 2, 1, d=36)
    v.requires_grad_()
    flash_ck.flash_attn_func(q * 3000, k * 3000, v, causal=True, num_splits=1).sum().backward()
    torch.testing.assert_close(v.grad.sum(1), torch.full_like(v[:, 0], 2 * 70))


@pytest.mark.core
def test_tf32_follows_torchs_setting_at_each_call(backend):
    if not is_nvidia(backend):
        pytest.skip("only NVIDIA's kernels have TF32")
    inputs = [x.requires_grad_() for x in qkv(backend, 1, 70, 150, 2, 1, d=36)]

    def results(attend):
        out = attend(*inputs)
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    def error(attend):
        return max(((x - truth).norm() / truth.norm()).item() for x, truth in zip(results(attend), exact, strict=True))

    exact = results(lambda *tensors: reference.attention(*tensors, torch.float64).out)
    attend = functools.partial(flash_ck.flash_attn_func, num_splits=1)
    for each in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True)):
        assert error(each) < 2**-18
        with precision("high"):
            assert 2**-14 < error(each) < 2**-8
        assert error(each) < 2**-18


@pytest.mark.core
@pytest.mark.parametrize("name", ["highest", "high"])
def test_a_nan_of_all_ones_is_not_rounded_away(backend, name):
    q, k, v = qkv(backend, 1, 70, 150, 2, 1, d=36)
    q.view(torch.int32)[0, 3, 1, 5] = 2**31 - 1
    with precision(name):
        out = flash_ck.flash_attn_func(q, k, v, num_splits=1)
    assert out[0, 3, 1].isnan().all() and out.isnan().sum() == 36


def test_a_wider_backward_pass_is_refused(backend):
    if not backend.has_kernels:
        pytest.skip("the torch backend has no such limit")
    q, k, v = qkv(backend, 1, 70, 50, 1, d=512)
    with pytest.raises(ValueError, match=r"256.*float32|float32.*256"):
        flash_ck.flash_attn_func(q.requires_grad_(), k, v, num_splits=1).sum().backward()
    with pytest.raises(ValueError, match="tf32"):
        Problem(op="fwd", dtype="bfloat16", head_dim=64, tf32=True)
