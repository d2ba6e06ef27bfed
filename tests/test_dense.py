"""Dense attention, forward and backward: shapes, heads, dtypes and the band."""

import math

import pytest
import torch

import flash_ck
from tests.support.verify import verify

core, gpu = pytest.mark.core, pytest.mark.gpu


@pytest.mark.cdna
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        (1, 1),
        (1, 300),
        (5, 2),
        (64, 64),
        (128, 256),
        (129, 127),
        (300, 77),
        pytest.param(273, 531, marks=core),
        pytest.param(2048, 2048, marks=gpu),
        pytest.param(1023, 4099, marks=gpu),
        pytest.param(3001, 1025, marks=gpu),
    ],
)
def test_lengths(backend, queries, keys, causal):
    verify(backend, *backend.qkv(1, queries, keys), causal=causal)


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (4, 1), (6, 2), (7, 1)])
def test_grouped_heads(backend, heads, kv_heads):
    verify(backend, *backend.qkv(2, 70, 150, heads, kv_heads), causal=True)


@gpu
@pytest.mark.parametrize(("d", "dv"), [(64, 64), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_more_tiles_than_the_gpu_holds(backend, d, dv, causal):
    verify(backend, *backend.qkv(6, 400, 400, 12, 4, d, dv), causal=causal)


@pytest.mark.parametrize(
    ("d", "dv", "dtype"),
    [
        (1, 1, torch.bfloat16),
        (32, 32, torch.float16),
        (59, 59, torch.bfloat16),
        (64, 64, torch.float16),
        (96, 96, torch.bfloat16),
        pytest.param(128, 128, torch.float16, marks=core),
        (128, 128, torch.bfloat16),
        pytest.param(192, 128, torch.bfloat16, marks=core),
        pytest.param(136, 72, torch.float16, marks=gpu),
        pytest.param(176, 128, torch.float16, marks=gpu),
        (40, 136, torch.bfloat16),
        (256, 256, torch.bfloat16),
        pytest.param(160, 160, torch.float16, marks=gpu),
        pytest.param(255, 7, torch.float16, marks=gpu),
    ],
    ids=str,
)
def test_head_dims(backend, d, dv, dtype):
    verify(backend, *backend.qkv(1, 150, 270, 2, 1, d, dv, dtype), causal=True)


def test_fp64_is_for_the_torch_backend(backend):
    dtype = torch.float64
    q, k, v = backend.qkv(2, 140, 600, 4, 2, dtype=dtype)
    if backend.has_kernels:
        with pytest.raises(TypeError, match=str(dtype)):
            flash_ck.flash_attn_func(q, k, v)
    else:
        extras = {"bias": backend.randn(140, 600, dtype=dtype), "learnable_sink": backend.randn(4, dtype=dtype)}
        verify(backend, q, k, v, causal=True, softcap=3.0, dropout_p=0.2, through_lse=True, **extras)


@pytest.mark.cdna
@pytest.mark.parametrize(("queries", "keys"), [(200, 330), (330, 200)])
@pytest.mark.parametrize(
    "window_size",
    [(0, 0), pytest.param((70, 9), marks=core), (128, -1), (None, 127), (200, 200), (-5, 2**40), (2**31, 0)],
    ids=str,
)
def test_window(backend, queries, keys, window_size):
    verify(backend, *backend.qkv(1, queries, keys, heads=1), window_size=window_size)


def test_causal_closes_the_right_of_a_window(backend):
    verify(backend, *backend.qkv(1, 150, 150), causal=True, window_size=(40, 40))


@pytest.mark.parametrize("diagonal", ["top_left", 37, -37, 400, -400, 2**30, -(2**30)])
@pytest.mark.parametrize("window_size", [(-1, 0), (50, 3), (2**31 - 1, 2**30)], ids=str)
def test_diagonal(backend, diagonal, window_size):
    verify(backend, *backend.qkv(1, 140, 210, heads=1), diagonal=diagonal, window_size=window_size)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_used_lengths(backend, causal):
    used = {"seqused_q": backend.index([150, 0, 33, 129]), "seqused_k": backend.index([140, 9, 0, 260])}
    verify(backend, *backend.qkv(4, 150, 260, 2, 1), causal=causal, through_lse=True, **used)


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0), (2, 0, 0)])
def test_empty_shapes(backend, batch, queries, keys):
    verify(backend, *backend.qkv(batch, queries, keys), causal=True)


def test_gradient_through_the_lse(backend):
    verify(backend, *backend.qkv(2, 140, 90), causal=True, through_lse=True)


@pytest.mark.parametrize("flag", ["return_lse", "return_attn_probs"])
def test_loss_on_the_lse_alone(backend, flag):
    """With one key the LSE is the score, so dq is scale * k."""
    q, k, v = (x.requires_grad_() for x in backend.qkv(1, 1, 1))
    flash_ck.flash_attn_func(q, k, v, softmax_scale=0.25, **{flag: True})[1].sum().backward()
    torch.testing.assert_close((q.grad, k.grad, v.grad), (k / 4, q / 4, torch.zeros_like(v)))


def test_what_is_returned(backend):
    q, k, v = backend.qkv(2, 5, 7)
    out = flash_ck.flash_attn_func(q, k, v)
    again, lse, s_dmask = flash_ck.flash_attn_func(q, k, v, return_attn_probs=True)
    assert torch.equal(out, again) and out.is_contiguous()
    assert (lse.shape, lse.dtype, s_dmask.numel()) == ((2, 2, 5), torch.float32, 0)


def test_kv_packed(backend):
    def attend(q, k, v, **options):
        return flash_ck.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), return_lse=True, **options)

    verify(backend, *backend.qkv(2, 70, 140, 4, 2), attend, causal=True, softmax_scale=0.2)


def test_qkv_packed(backend):
    def attend(q, k, v, **options):
        return flash_ck.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), return_lse=True, **options)

    verify(backend, *backend.qkv(2, 140, 140), attend, window_size=(30, 2))


def test_backward_accepts_a_positive_infinite_lse(backend):
    """Other libraries mark a query that sees no key so, and ring attention hands their LSE to our backward."""
    q, k, v = backend.qkv(1, 5, 2)
    out, lse = flash_ck.flash_attn_func(q, k, v, causal=True, return_lse=True)
    call, dout = backend.calls[-1], torch.randn_like(out)
    negative, positive = (
        flash_ck.ops.attention.backward(call, out, given, dout, None, True, False, False)
        for given in (lse, lse.masked_fill(lse == -math.inf, math.inf))
    )
    torch.testing.assert_close(positive, negative, rtol=0, atol=0)
