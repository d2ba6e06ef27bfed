"""`indices`: each query attends to its own list of keys."""

from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import flash_ck
from tests.support import layouts
from tests.support.verify import verify, verify_result


def lists(backend, batch, queries, keys, topk):
    """With repeats, and with values before and past the keys."""
    indices = torch.randint(-keys // 8, keys + keys // 8, (batch, queries, topk), device=backend.device).int()
    indices[..., 1::16] = -1
    return indices


@pytest.mark.core
@pytest.mark.parametrize("num_splits", [1, 3])
def test_mla(backend, num_splits):
    q, k, _ = backend.qkv(2, 2, 300, 16, 1, d=576)
    options = {"indices": lists(backend, 2, 2, 300, 150), "seqused_k": backend.index([300, 77])}
    attend = layouts.aliased(partial(layouts.paged, page=64))
    verify(backend, q, k, k[..., :512].clone(), attend, train=(), num_splits=num_splits, **options)


@pytest.mark.parametrize("topk", [0, 1, 70])
def test_ordinary_heads(backend, topk):
    options = {"indices": lists(backend, 2, 5, 100, topk), "seqused_q": backend.index([5, 2]), "num_splits": 1}
    verify(backend, *backend.qkv(2, 5, 100, 6, 2), layouts.cached, train=(), **options)


def test_the_band_and_the_scores_see_positions(backend):
    options = {
        "alibi_slopes": backend.rand(6) / 10,
        "bias": backend.randn(2, 6, 5, 100),
        "attn_mask": backend.rand(5, 100) < 0.8,
        "learnable_sink": backend.randn(6),
        "score_mod": lambda score, b, h, i, j: score + (j % 5 - i) * 0.25,
        "mask_mod": lambda b, h, i, j: (i + j) % 7 != 0,
        "indices": lists(backend, 2, 5, 100, 70),
        "seqused_k": backend.index([100, 30]),
    }
    verify(backend, *backend.qkv(2, 5, 100, 6, 2), layouts.cached, train=(), window_size=(60, 0), **options)


def test_packed_queries(backend):
    used = {"seqused_q": backend.index([1, 0, 20]), "seqused_k": backend.index([100, 9, 50])}
    indices = lists(backend, 3, 20, 100, 40)
    verify(backend, *backend.qkv(3, 20, 100, 6, 2), layouts.ragged, train=(), indices=indices, num_splits=1, **used)


def test_positions_count_from_the_first_live_key(backend):
    q, k, v = backend.qkv(1, 5, 100, 6, 2)
    indices, caches = lists(backend, 1, 5, 70, 40), [torch.cat([x * torch.nan, x]) for x in (k, v)]
    where = {"cache_leftpad": backend.index([20]), "cache_batch_idx": backend.index([1]), "cache_seqlens": 90}
    results = flash_ck.flash_attn_with_kvcache(q, *caches, indices=indices, return_lse=True, num_splits=1, **where)
    verify_result(backend, *results, q, k[:, 20:90], v[:, 20:90], indices=indices)


def test_int64_values_do_not_wrap_round(backend):
    indices = lists(backend, 2, 5, 100, 80).long()
    indices[..., ::3] += 2**32
    verify(backend, *backend.qkv(2, 5, 100, 6, 2), layouts.cached, train=(), indices=indices[..., ::2], num_splits=1)


@pytest.mark.parametrize("indices", [torch.zeros(2, 3, 4), torch.zeros(2, 1, 4).int(), torch.zeros(6, 4).int(), [0]])
def test_refused_by_name(indices):
    x = torch.zeros(2, 3, 1, 8)
    with pytest.raises((TypeError, ValueError), match="indices must"):
        flash_ck.flash_attn_with_kvcache(x, x, x, indices=indices)


def decode(q, qv, cache, indices):
    return flash_ck.flash_attn_with_kvcache(q, cache[..., 32:], cache[..., :32], qv=qv, indices=indices)


def samples(count):
    return *(torch.randn(count, 2, *shape) for shape in ((3, 4, 8), (3, 4, 32), (20, 1, 40))), torch.randint(
        -1, 20, (count, 2, 3, 6)
    )


@pytest.mark.parametrize("in_dims", [(0, 0, 0, 0), (None, None, None, 0), (None, 0, None, None)])
def test_vmap(in_dims):
    inputs = [x if dim == 0 else x[0] for x, dim in zip(samples(3), in_dims, strict=True)]
    each = [decode(*(x[n] if dim == 0 else x for x, dim in zip(inputs, in_dims, strict=True))) for n in range(3)]
    torch.testing.assert_close(torch.vmap(decode, in_dims)(*inputs), torch.stack(each))


def test_flops_count_the_listed_keys_and_both_queries():
    with FlopCounterMode(display=False) as counter:
        decode(*(x[0] for x in samples(1)))
    assert counter.get_total_flops() == 2 * (2 * 3 * 4 * 6) * (8 + 32 + 32)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_step(dynamic):
    def step(q, cache, k, indices, offsets, lengths, table):
        ragged = {
            "cu_seqlens_q": offsets,
            "cu_seqlens_k_new": offsets,
            "max_seqlen_q": 2,
            "rotary_seqlens": lengths // 2,
        }
        return flash_ck.flash_attn_with_kvcache(
            q, cache, cache[..., :32], k, None, table, table, lengths, indices=indices, sm_margin=1, **ragged
        )

    def inputs():
        torch.manual_seed(0)
        tensors = torch.randn(3, 4, 40), torch.randn(2, 20, 1, 40), torch.randn(3, 1, 40), torch.randint(8, (3, 6))
        return *tensors, torch.tensor([0, 2, 3]), torch.tensor([5, 7]), torch.randn(20, 4)

    torch.compiler.reset()
    compiled, eager = inputs(), inputs()
    found = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=dynamic)(*compiled)
    torch.testing.assert_close((found, compiled), (step(*eager), eager))
