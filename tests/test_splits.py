"""Split-KV and the packing of grouped heads give what the plain path gives; and `flash_attn_combine`."""

import math

import pytest
import torch

import flash_ck
from flash_ck import _C
from flash_ck.backends import select
from tests.support import layouts, tolerance
from tests.support.verify import same_bits, verify

core, gpu = pytest.mark.core, pytest.mark.gpu


@pytest.mark.parametrize("num_splits", [0, 1, 2, 7, 128])
def test_decode(backend, num_splits):
    options = {"seqused_k": backend.index([900, 1, 0, 257]), "num_splits": num_splits, "causal": True}
    verify(backend, *backend.qkv(4, 1, 900, 8, 2), layouts.cached, train=(), **options)


@pytest.mark.parametrize("attend", [layouts.cached, pytest.param(layouts.unified, marks=core)])
@pytest.mark.parametrize("ragged", [False, True], ids=["alike", "ragged"])
def test_the_device_uses_fewer_splits_for_like_lengths(backend, attend, ragged):
    def inputs(batch):
        lengths = [keys - entry % 2 * (1500 if ragged else 20) for entry in range(batch)]
        options = {"seqused_k": backend.index(lengths), "learnable_sink": backend.rand(8), "causal": True}
        if attend is layouts.unified:
            options["seqused_q"] = backend.index([1] * batch)
        return backend.qkv(batch, 1, keys, 8, 1), options

    def splits(batch, ragged):
        return _C.choose_splits(launched[-1]._tiles, batch, keys, select(qkv[0]).device.units, ragged)

    if backend.prefers_cdna:
        pytest.skip("only the tiles for few queries look at the lengths")
    keys = 2400  # too many for one block
    qkv, options = inputs(2)
    with backend.record() as launched:
        attend(*qkv, **options)
    batch = next(batch for batch in range(2, 2000) if splits(batch, False) < splits(batch, True))
    qkv, options = inputs(batch)
    out = verify(backend, *qkv, attend, train=(), **options)["out"]
    assert same_bits(out, attend(*qkv, num_splits=splits(batch, ragged), **options)[0])


@core
@pytest.mark.parametrize("attend", [layouts.cached, layouts.unified])
def test_like_lengths_that_fill_the_gpu_are_not_merged(backend, attend):
    """The kernel for splits then writes the results itself."""
    if not backend.has_kernels:
        pytest.skip("about the kernels")
    keys, units = 2400, select(backend.randn(1)).device.units
    with backend.record() as launched:
        layouts.cached(*backend.qkv(1, 1, keys, 8, 1), num_splits=1)
    batch = units * launched[0]._pipeline.resident_blocks(launched[0]._tiling)
    options = {"seqused_k": backend.index([keys - entry % 2 * 20 for entry in range(batch)]), "causal": True}
    if attend is layouts.unified:
        options["seqused_q"] = backend.index([1] * batch)
    with backend.record() as launched:
        verify(backend, *backend.qkv(batch, 1, keys, 8, 1), attend, train=(), learnable_sink=backend.rand(8), **options)
    assert launched[-1].problem.op == "splitkv"


@gpu
@pytest.mark.parametrize("attend", [layouts.cached, layouts.paged])
@pytest.mark.parametrize("lengths", [[32768], [8192, 5000, 17, 8191], [8192, 8000] * 16], ids=str)
def test_decode_from_long_caches(backend, attend, lengths):
    qkv = backend.qkv(len(lengths), 1, max(lengths), 16, 4, 128)
    verify(backend, *qkv, attend, train=(), seqused_k=backend.index(lengths), causal=True)


@pytest.mark.parametrize("num_splits", [1, 4])
@pytest.mark.parametrize(("queries", "heads", "kv_heads"), [(1, 8, 2), (3, 7, 1), (20, 14, 2), (2, 3, 3), (2, 140, 1)])
def test_packed_heads_keep_their_token_and_slope(backend, queries, heads, kv_heads, num_splits):
    options = {"window_size": (150, 0), "alibi_slopes": backend.rand(heads) / 10, "num_splits": num_splits}
    verify(backend, *backend.qkv(2, queries, 300, heads, kv_heads), layouts.cached, train=(), **options)


@pytest.mark.parametrize("d", [128, 256, 72])
def test_decode_head_dims(backend, d):
    verify(backend, *backend.qkv(2, 1, 300, 8, 2, d), layouts.cached, train=(), num_splits=4, causal=True)


@pytest.mark.parametrize("attend", [layouts.dense, layouts.varlen])
def test_split_forward_with_a_backward(backend, attend):
    used = {"seqused_q": backend.index([140, 3]), "seqused_k": backend.index([100, 400])}
    verify(backend, *backend.qkv(2, 140, 400), attend, causal=True, num_splits=3, **used)


def test_unsplit_result_does_not_depend_on_the_batch(backend):
    q, k, v = backend.qkv(5, 1, 700, 8, 2)
    lengths = backend.index([650, 700, 3, 64, 400])
    together = layouts.cached(q, k, v, lengths, causal=True, num_splits=1)
    alone = layouts.cached(q[:1], k[:1], v[:1], lengths[:1], causal=True, num_splits=1)
    assert all(torch.equal(a[:1], b) for a, b in zip(together, alone, strict=True))


@pytest.mark.parametrize(
    ("parts", "d", "dtype"),
    [
        pytest.param(3, 64, torch.float32, marks=core),
        (1, 64, torch.float32),
        (128, 64, torch.float32),
        (4, 59, torch.bfloat16),
        (2, 256, torch.float16),
    ],
    ids=str,
)
def test_combine(backend, parts, d, dtype):
    outs = backend.randn(parts, 2, 3, 37, d, dtype=dtype).transpose(2, 3)
    lses = backend.randn(parts, 2, 3, 37, dtype=torch.float32) * 3 + 200
    lses[0, 0], lses[:, 1, 2, 5] = -math.inf, -math.inf
    empty = (lses == -math.inf).mT[..., None]

    def plain(wide):
        weights = lses.to(wide).softmax(0).nan_to_num(0).mT[..., None]
        terms = weights * outs.to(wide)
        return terms.sum(0), lses.to(wide).logsumexp(0), terms.norm(dim=0)

    out, lse = flash_ck.flash_attn_combine(outs.masked_fill(empty, math.nan), lses)
    (exact, exact_lse, terms), (plain_out, plain_lse, _) = plain(torch.float64), plain(torch.float32)
    # An fp32 LSE near 200 is the coarsest number here: a weight may move by one ulp of it.
    least = tolerance.floor(exact, terms, dtype) + tolerance.ULPS * 2**-16 * terms
    tolerance.assert_within("out", out, exact, plain_out.to(dtype), tolerance.FORWARD_FACTOR, least)
    least = tolerance.ULPS * torch.full_like(exact_lse, 2**-16)
    tolerance.assert_within("lse", lse, exact_lse, plain_lse, tolerance.FORWARD_FACTOR, least)
    assert out.dtype == dtype


def test_combining_parts_is_attention_over_all_keys(backend):
    """As ring attention does it; the first queries see nothing of the second part."""

    def in_two_parts(q, k, v, causal):
        cuts = (slice(0, 90), slice(90, None))
        parts = [layouts.dense(q, k[:, cut], v[:, cut], causal=causal, diagonal=-cut.start) for cut in cuts]
        outs, lses = (torch.stack(results) for results in zip(*parts, strict=True))
        out, lse = flash_ck.flash_attn_combine(outs.float(), lses)
        return out.to(q.dtype), lse

    verify(backend, *backend.qkv(1, 150, 150), in_two_parts, causal=True, through_lse=True)


def test_combine_gradcheck():
    outs, lses = torch.randn(3, 1, 2, 2, 3, dtype=torch.float64), torch.randn(3, 1, 2, 2, dtype=torch.float64)
    assert torch.autograd.gradcheck(flash_ck.flash_attn_combine, (outs.requires_grad_(), lses.requires_grad_()))


@pytest.mark.parametrize("paged", [False, True], ids=["packed", "paged"])
def test_unsplit_sequence_has_the_same_bits_alone_and_in_company(backend, paged):
    if not backend.has_kernels:
        pytest.skip("about the choice of tiles")
    queries, keys = [1, 30, 300], 320
    q, (k, v) = backend.randn(sum(queries), 2, 64), backend.randn(2, len(queries), keys, 2, 64)
    starts = [0, 1, 31, 331]

    def attend(first, last):
        count, own_q = last - first, q[starts[first] : starts[last]]
        cu_q = backend.index([start - starts[first] for start in starts[first : last + 1]])
        lengths = (cu_q, backend.index(range(0, (count + 1) * keys, keys)), max(queries[first:last]), keys)
        cache = [x[first:last].reshape((-1, 16, 2, 64) if paged else (-1, 2, 64)) for x in (k, v)]
        table = backend.index(range(count * keys // 16)).view(count, -1) if paged else None
        return flash_ck.flash_attn_varlen_func(own_q, *cache, *lengths, causal=True, block_table=table, num_splits=1)

    assert torch.equal(torch.cat([attend(i, i + 1) for i in range(3)]), attend(0, 3))
