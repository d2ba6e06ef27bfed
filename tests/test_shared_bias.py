"""A bias that many batch entries or heads share, which the kernels copy into blocks first."""

import math

import pytest
import torch

from tests.support.verify import verify


def verify_blocked(backend, batch, queries, keys, heads, kv_heads, d, bias, **options):
    qkv = backend.qkv(batch, queries, keys, heads, kv_heads, d, dtype=options.pop("dtype", torch.bfloat16))
    with backend.record() as launched:
        found = verify(backend, *(x + 0.5 for x in qkv), bias=bias, **options)
    assert all(solution.problem._blocked_bias for solution in launched)
    return found


def enough(backend, scores):
    """The batch entries, of so many scores each, that make the copy pay."""
    return max(16, math.ceil((10e6 if backend.is_gpu else 1.1e5) / scores))


@pytest.mark.core
@pytest.mark.cdna
@pytest.mark.parametrize(("queries", "keys", "d"), [(49, 49, 32), (150, 270, 64)])
def test_shared_by_the_batch(backend, queries, keys, d):
    bias = backend.randn(1, 2, queries, keys) * 2 + 1
    verify_blocked(backend, enough(backend, 2 * queries * keys), queries, keys, 2, 2, d, bias)


def test_a_large_batch_adds_to_several_copies_of_the_gradient(backend):
    verify_blocked(backend, enough(backend, 49 * 49) | 35, 49, 49, 1, 1, 32, backend.randn(49, 49))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_shared_by_the_heads_in_its_own_dtype_and_layout(backend, dtype):
    batch = enough(backend, 16 * 70 * 140) if backend.is_gpu else 2
    bias = backend.randn(batch, 1, 140, 70, dtype=dtype).mT
    verify_blocked(backend, batch, 70, 140, 16, 2, 128, bias, causal=True, through_lse=True)


@pytest.mark.parametrize("shape", [(1, 2), (0, 2)], ids=["summed", "stored"])
def test_an_expanded_bias_has_a_gradient_of_its_own_shape(backend, shape):
    batch = enough(backend, 2 * 60 * 90)
    bias = backend.randn(60, 90).expand(shape[0] or batch, shape[1], 60, 90)
    verify_blocked(backend, batch, 60, 90, 2, 1, 64, bias)


def test_fixed_and_hiding_scores(backend):
    bias = backend.randn(100, 300)
    bias[3], bias[64:, :200], bias[7] = -math.inf, -math.inf, -1e9
    verify_blocked(backend, enough(backend, 100 * 300), 100, 300, 1, 1, 64, bias, train=("q", "k", "v"))


@pytest.mark.cdna
@pytest.mark.parametrize("deterministic", [False, True])
def test_beside_other_features(backend, deterministic):
    options = {"softcap": 4.0, "dropout_p": 0.1, "attn_mask": backend.rand(140, 520) < 0.7, "causal": True}
    bias = backend.randn(140, 520)
    verify_blocked(
        backend, enough(backend, 140 * 520), 140, 520, 1, 1, 64, bias, deterministic=deterministic, **options
    )


@pytest.mark.parametrize(("d", "dtype"), [(256, torch.bfloat16), (512, torch.float16), (64, torch.float32)], ids=str)
def test_wide_heads_and_fp32(backend, d, dtype):
    bias = backend.randn(70, 100, dtype=dtype)
    verify_blocked(backend, enough(backend, 70 * 100), 70, 100, 1, 1, d, bias, dtype=dtype)


def test_a_bias_that_few_share_is_read_in_place(backend):
    with backend.record() as launched:
        verify(backend, *backend.qkv(2, 300, 300), bias=backend.randn(1, 2, 300, 300))
    assert not any(solution.problem._blocked_bias for solution in launched)
