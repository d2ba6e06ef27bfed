"""flash_attn_with_kvcache: where sequences lie in a cache, appending, and rotary."""

import math

import pytest
import torch

import flash_ck
from tests.support import layouts, reference
from tests.support.verify import same_bits, verify, verify_result, with_nan

CAPACITY = 288


def rotary_tables(backend, pairs, dtype=torch.bfloat16):
    angles = backend.rand(CAPACITY + 8, pairs) * 2 * math.pi
    return angles.cos().to(dtype), angles.sin().to(dtype)


def check_step(
    backend, lengths, *, queries=3, new=3, entries=None, leftpad=None, page=None, pairs=None, interleaved=True,
    d=64, dv=None, dtype=torch.bfloat16, **options,
):  # fmt: skip
    """One append and attend. The whole cache is compared afterwards, so a stray write fails too."""
    batch = len(lengths)
    q, k, v = backend.qkv(batch, queries, CAPACITY, 6, 2, d, dv, dtype)
    _, new_k, new_v = backend.qkv(batch, 0, new, 2, 2, d, dv, dtype)
    lengths, pads = backend.index(lengths), backend.index(leftpad or [0] * batch)
    live = layouts.live_tokens(k, lengths) & ~layouts.live_tokens(k, pads)
    k, v = with_nan(k, live), with_nan(v, live)

    arguments = {"cache_seqlens": lengths.clone(), "cache_leftpad": leftpad and pads, "rotary_interleaved": interleaved}
    rotated_q, rotated_k = q, new_k
    slots = lengths[:, None] + torch.arange(new, device=q.device)
    if pairs:
        tables = arguments["rotary_cos"], arguments["rotary_sin"] = rotary_tables(backend, pairs, dtype)
        steps = torch.arange(queries, device=q.device) * bool(options.keys() & {"causal", "window_size"})
        rotated_q = reference.rotate(q, *tables, lengths[:, None] + steps, interleaved).to(dtype)
        rotated_k = reference.rotate(new_k, *tables, slots, interleaved).to(dtype)

    rows = torch.arange(batch, device=q.device)[:, None]
    after = [x.index_put((rows, slots.long()), added) for x, added in ((k, rotated_k), (v, new_v))]

    def as_cache(k, v):
        if page:
            torch.manual_seed(1)  # the same shuffle before and after
            *pools, arguments["block_table"] = layouts.paginate(k, v, lengths + new, page, unused=())
            return pools
        if entries:
            arguments["cache_batch_idx"] = backend.index(entries)
        index = (backend.index(entries or range(batch), torch.int64),)
        return [x.new_full((batch + 2, *x.shape[1:]), math.nan).index_put(index, x) for x in (k, v)]

    expected, caches, given_q = as_cache(*after), as_cache(k, v), q.clone()
    out, lse = flash_ck.flash_attn_with_kvcache(given_q, *caches, new_k, new_v, return_lse=True, **arguments, **options)
    # Products of 16-bit numbers are exact in fp32, so rotation has one right answer.
    torch.testing.assert_close(caches, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(arguments["cache_seqlens"], lengths) and torch.equal(given_q, q)

    from_key_0 = [torch.stack([row.roll(-pad, 0) for row, pad in zip(x, pads.tolist(), strict=True)]) for x in after]
    verify_result(backend, out, lse, rotated_q, *from_key_0, seqused_k=lengths + new - pads, **options)


@pytest.mark.parametrize(("queries", "new"), [(1, 1), (3, 3), (2, 5), (5, 2), (140, 140), (2, 0)])
def test_append(backend, queries, new):
    check_step(backend, [0, 127, CAPACITY - new], queries=queries, new=new, causal=True)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("band", [{"causal": True}, {"window_size": (100, -1)}, {}], ids=str)
def test_rotary(backend, interleaved, band):
    check_step(backend, [5, 200], pairs=16, interleaved=interleaved, **band)


@pytest.mark.parametrize(("d", "dv", "pairs"), [(64, 64, 32), (64, 64, 3), (128, 64, 64), (59, 59, 8)])
def test_rotary_widths(backend, d, dv, pairs):
    check_step(backend, [5, 200], pairs=pairs, interleaved=False, d=d, dv=dv, causal=True)


def test_fp16(backend):
    check_step(backend, [5, 200], pairs=16, dtype=torch.float16, causal=True)


def test_cache_batch_idx(backend):
    check_step(backend, [200, 0, 77], entries=[4, 0, 2], causal=True)


@pytest.mark.parametrize("page", [None, 48])
@pytest.mark.parametrize("num_splits", [1, 3])
def test_leftpad(backend, num_splits, page):
    """Key 0 is the first live slot, for the band, ALiBi and the bias alike."""
    options = {"alibi_slopes": backend.rand(6) / 10, "bias": backend.randn(CAPACITY), "num_splits": num_splits}
    check_step(backend, [280, 9, 150], leftpad=[131, 9, 0], page=page, causal=True, diagonal=100, **options)


@pytest.mark.core
def test_entries_leftpad_and_rotary_together(backend):
    check_step(backend, [280, 9], entries=[3, 1], leftpad=[70, 2], pairs=16, causal=True, num_splits=2)


@pytest.mark.parametrize("page", [1, 16, 48, 288])
def test_append_across_pages(backend, page):
    check_step(backend, [0, 47, 200], queries=20, new=20, page=page, pairs=16, causal=True)


@pytest.mark.core
@pytest.mark.cdna
@pytest.mark.parametrize("queries", [1, 140])
def test_pages_leftpad_and_rotary_together(backend, queries):
    check_step(backend, [148, 9], queries=queries, new=queries, leftpad=[70, 2], page=16, pairs=16, causal=True)


@pytest.mark.parametrize("length", [None, 0, 130])
def test_cache_seqlens_as_an_int_or_none(backend, length):
    q, k, v = backend.qkv(2, 2, 200)
    results = flash_ck.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, causal=True, return_softmax_lse=True)
    verify_result(backend, *results, q, k[:, :length], v[:, :length], causal=True)


def test_used_queries(backend):
    used = {"seqused_q": backend.index([4, 0, 1]), "seqused_k": backend.index([200, 5, 130], torch.int64)}
    verify(backend, *backend.qkv(3, 4, 200, 4, 2), layouts.cached, train=(), causal=True, num_splits=2, **used)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 2, 3, 1)], ids=["head-major", "column-major"])
def test_append_to_a_strided_cache(backend, order):
    q, k, v = backend.qkv(2, 1, 136)
    back = [order.index(axis) for axis in range(4)]
    caches = [x.permute(order).contiguous().permute(back) for x in (k, v)]
    k[:, 130], v[:, 130] = q[:, 0], -q[:, 0]
    results = flash_ck.flash_attn_with_kvcache(q, *caches, q, -q, cache_seqlens=130, causal=True, return_lse=True)
    assert same_bits(caches[0], k) and same_bits(caches[1], v)
    verify_result(backend, *results, q, k[:, :131], v[:, :131], causal=True)


def test_autograd_notices_an_append(backend):
    q, k, v = backend.qkv(1, 1, 8)
    out = flash_ck.flash_attn_func(q.requires_grad_(), k, v, causal=True)
    assert not flash_ck.flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=3, causal=True).requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
