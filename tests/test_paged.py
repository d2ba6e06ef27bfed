"""Paged caches, through the cache function, the varlen function and unified_attention."""

from functools import partial

import pytest
import torch

import flash_ck
from tests.support import layouts
from tests.support.verify import verify, verify_result

core, gpu = pytest.mark.core, pytest.mark.gpu

# A prefill, a decode, an idle slot, a chunk of a prefill, and speculative tokens.
MIXED = ([140, 1, 0, 37, 4], [140, 300, 50, 270, 129])


def verify_mixed(backend, attend, lengths=MIXED, heads=4, kv_heads=2, d=64, dv=None, index=torch.int32, **options):
    queries, keys = lengths
    used = {"seqused_q": backend.index(queries, index), "seqused_k": backend.index(keys, index)}
    qkv = backend.qkv(len(queries), max(queries), max(keys), heads, kv_heads, d, dv)
    verify(backend, *qkv, attend, train=(), **used, **options)


@pytest.mark.parametrize("page", [1, 7, 16, 48, 256])
@pytest.mark.parametrize("unused", [(), (-1, 2**30)], ids=["exact table", "garbage after"])
def test_page_sizes(backend, page, unused):
    attend = partial(layouts.paged, page=page, unused=unused)
    verify(backend, *backend.qkv(3, 2, 300, 4, 2), attend, train=(), seqused_k=backend.index([17, 0, 300]), causal=True)


def verify_padded(backend, q, k, v, wrap=lambda attend: attend, **options):
    """The padding ends within a page, at a page's edge, and with the last slot."""
    attend = wrap(partial(layouts.paged, leftpad=backend.index([37, 128, 288])))
    verify(backend, q, k, v, attend, train=(), seqused_k=backend.index([251, 17, 0]), **options)


@pytest.mark.parametrize(
    "options", [{"window_size": (100, 0), "num_splits": 3}, {"attention_chunk": 50, "num_splits": 1}], ids=str
)
def test_leftpad(backend, options):
    verify_padded(backend, *backend.qkv(3, 2, 288, 4, 2), **options)


def test_leftpad_of_fp8_pages(backend):
    q, k, v = backend.qkv(3, 2, 288, 4, 2)
    verify_padded(backend, q, (k * 16).to(backend.fp8), (v * 8).to(backend.fp8), k_descale=1 / 16, v_descale=1 / 8)


@core
@pytest.mark.parametrize("topk", [0, 70])
def test_leftpad_of_mla(backend, topk):
    q, k, _ = backend.qkv(3, 2, 288, 16, 1, d=576)
    indices = torch.randint(-40, 300, (3, 2, topk), device=backend.device) if topk else None
    verify_padded(backend, q, k, k[..., :512].clone(), layouts.aliased, indices=indices, num_splits=1)


@core
def test_leftpad_never_takes_the_kernel_of_a_call_without_it(backend):
    qkv = backend.qkv(3, 2, 288, 4, 2)
    verify(backend, *qkv, layouts.paged, train=(), seqused_k=backend.index([251, 17, 0]))
    verify_padded(backend, *qkv)


@pytest.mark.parametrize("page", [5, 16, 128])
def test_varlen(backend, page):
    verify_mixed(backend, partial(layouts.paged_varlen, page=page), causal=True)


@pytest.mark.cdna
@pytest.mark.parametrize("num_splits", [0, 1, 3])
@pytest.mark.parametrize("band", [{"causal": True}, {}, {"window_size": (60, 2)}], ids=str)
def test_unified(backend, band, num_splits):
    verify_mixed(backend, layouts.unified, num_splits=num_splits, **band)


@core
def test_unified_with_every_feature(backend):
    features = {"softcap": 4.0, "alibi_slopes": backend.rand(7) / 10, "learnable_sink": backend.randn(7) + 2}
    verify_mixed(backend, layouts.unified, heads=7, kv_heads=1, window_size=(200, 0), softmax_scale=0.2, **features)


@pytest.mark.parametrize(("d", "dv"), [(128, 128), (80, 48)])
def test_unified_head_dims(backend, d, dv):
    verify_mixed(backend, layouts.unified, heads=2, kv_heads=1, d=d, dv=dv, causal=True)


def test_unified_with_int64_indices(backend):
    verify_mixed(backend, layouts.unified, ([3, 1], [70, 200]), index=torch.int64, causal=True)


def test_unified_honours_descales_of_a_16_bit_cache(backend):
    descales = {"k_descale": backend.rand(2, 2) + 0.5, "v_descale": backend.rand(1).expand(2, 2) + 0.5}
    verify_mixed(backend, layouts.unified, ([3, 1], [70, 200]), causal=True, **descales)


@gpu
@pytest.mark.parametrize("page", [16, 256])
def test_long_prefill_among_decodes(backend, page):
    lengths = ([1, 1, 600, 2, 1], [1300, 1, 1200, 1025, 300])
    verify_mixed(backend, partial(layouts.unified, page=page), lengths, d=128, causal=True)


def test_unified_allocates_or_fills_any_out(backend):
    q, k, v = backend.qkv(2, 3, 40)
    used = backend.index([40, 20])
    k, v, table = layouts.paginate(k, v, used, 16)
    q, rest = q.flatten(0, 1), (backend.index([0, 3, 6]), 3, used, 40, 0.125, True, (-1, -1), table)
    buffer = q.new_zeros(2, 6, 67)
    flash_ck.unified_attention(q, k, v, buffer.transpose(0, 1)[..., 1:65], *rest)
    assert torch.equal(buffer.transpose(0, 1)[..., 1:65], flash_ck.unified_attention(q, k, v, None, *rest))
    assert not buffer[..., 0].any() and not buffer[..., 65:].any()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("fills", [False, True])
def test_unified_returns_the_lse(backend, fills, compiled):
    attend = flash_ck.unified_attention
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    q, k, v = backend.qkv(2, 3, 40)
    used = backend.index([40, 2])  # the second sequence's first query sees no key
    *pools, table = layouts.paginate(k, v, used, 16)
    into = torch.full_like(q.flatten(0, 1), torch.nan) if fills else None
    lengths = (backend.index([0, 3, 6]), 3, used, 40)
    out, lse = attend(q.flatten(0, 1), *pools, into, *lengths, None, True, (-1, -1), table, return_lse=True)
    assert out is into or not fills
    lse = lse.unflatten(1, (2, 3)).transpose(0, 1)
    verify_result(backend, out.view_as(q), lse, q, k, v, causal=True, seqused_k=used)
