"""The cache call with packed queries and new keys, and the append by slots."""

import math

import pytest
import torch

import flash_ck
import flash_ck.backends
from flash_ck.backends.protocol import Append
from flash_ck.ops import bounds
from tests.support import layouts, reference
from tests.support.verify import same_bits, verify, verify_result, with_nan

CAPACITY = 96


@pytest.mark.core
@pytest.mark.parametrize("page", [None, 16])
def test_packed_queries(backend, page):
    used = {"seqused_q": backend.index([1, 0, 40, 2]), "seqused_k": backend.index([96, 5, 47, 0])}
    attend = lambda **options: layouts.ragged(page=page, **options)  # noqa: E731
    verify(backend, *backend.qkv(4, 40, CAPACITY, 6, 2), attend, train=(), causal=True, **used)


def test_the_capacity_sizes_a_packed_bias(backend):
    used = {"seqused_q": backend.index([1, 7]), "seqused_k": backend.index([96, 47])}
    bias = backend.randn(2, 6, 7, CAPACITY)
    verify(backend, *backend.qkv(2, 7, CAPACITY, 6, 2), layouts.ragged, train=(), bias=bias, num_splits=1, **used)


@pytest.mark.parametrize("own_positions", [False, True])
@pytest.mark.parametrize(
    ("packs_q", "packs_k", "page"), [(1, 1, 16), (1, 1, None), (1, 0, None), (0, 1, 16), (0, 0, None)]
)
def test_append_and_rotate(backend, packs_q, packs_k, page, own_positions):
    q, k, v = backend.qkv(3, 5, CAPACITY, 6, 2)
    _, new_k, new_v = backend.qkv(3, 0, 4, 2, 2)
    lengths, starts = backend.index([92, 0, 15]), backend.index([3, 70, 0] if own_positions else [92, 0, 15])
    queries, added = backend.index([2, 5, 0] if packs_q else [5] * 3), backend.index([4, 0, 3] if packs_k else [4] * 3)
    k, v = (with_nan(x, layouts.live_tokens(x, lengths)) for x in (k, v))
    angles = backend.rand(75 if own_positions else 100, 16) * 2 * math.pi
    tables = angles.cos().bfloat16(), angles.sin().bfloat16()
    rotated_q, rotated_k = (
        reference.rotate(x, *tables, starts[:, None] + torch.arange(x.shape[1], device=x.device), True).bfloat16()
        for x in (q, new_k)
    )
    entry, step = layouts.live_tokens(new_k, added).nonzero(as_tuple=True)
    after = [x.index_put((entry, lengths[entry] + step), new[entry, step]) for x, new in ((k, rotated_k), (v, new_v))]

    options = {"cache_seqlens": lengths, "rotary_seqlens": starts if own_positions else None, "causal": True}

    def as_cache(k, v):
        if page:
            torch.manual_seed(1)  # the same shuffle before and after
            k, v, options["block_table"] = layouts.paginate(k, v, lengths + added, page, unused=())
        return k.clone(), v.clone()

    expected, caches = as_cache(*after), as_cache(k, v)
    if packs_q:
        q, options["cu_seqlens_q"] = layouts.pack(q, queries), layouts.cumulative(queries)
    if packs_k:
        new_k, new_v = layouts.pack(new_k, added), layouts.pack(new_v, added)
        options["cu_seqlens_k_new"] = layouts.cumulative(added).long()
    results = flash_ck.flash_attn_with_kvcache(
        q, *caches, new_k, new_v, *tables, return_lse=True, num_splits=1, **options
    )
    torch.testing.assert_close(caches, expected, rtol=0, atol=0, equal_nan=True)
    results = layouts.unpack(*results, rotated_q, queries) if packs_q else results
    verify_result(backend, *results, rotated_q, *after, seqused_q=queries, seqused_k=lengths + added, causal=True)


def test_a_packed_append_takes_each_sequences_descale(backend):
    caches, new = torch.zeros(2, 2, 8, 2, 64, device=backend.device).to(backend.fp8), backend.randn(3, 2, 64)
    descale = backend.rand(2, 2) + 0.5
    options = {"cu_seqlens_k_new": backend.index([0, 1, 3]), "cache_seqlens": 2, "k_descale": descale}
    flash_ck.flash_attn_with_kvcache(backend.randn(2, 1, 2, 64), *caches, new, new, **options)
    stored = caches.float()[:, [0, 1, 1], [2, 2, 3]]
    expected = torch.stack([new / descale[[0, 1, 1], :, None], new]).to(backend.fp8)
    assert torch.equal(stored, expected.float())


BAD = [
    {"cu_seqlens_k_new": [0, 5, 3]},
    {"cu_seqlens_k_new": [-(2**31), 2**31 - 1, 0]},
    {"cu_seqlens_k_new": [2, 3, 99]},
    {"cu_seqlens_q": [2**30, -(2**31), 7]},
    {"cache_seqlens": [14, 2**31 - 1]},
    {"rotary_seqlens": [-1, 2**31 - 1]},
    {"rotary_seqlens": [0, 14]},
]


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize("bad", BAD, ids=str)
def test_bad_values_raise_or_stay_in_bounds(backend, monkeypatch, bad, checked):
    guarded = torch.full((2, 4, 16, 2, 64), 7.0, dtype=torch.bfloat16, device=backend.device)
    good = {"cu_seqlens_q": [0, 3, 6], "cu_seqlens_k_new": [0, 3, 6], "cache_seqlens": [1, 2], "rotary_seqlens": [0, 0]}
    options = {name: backend.index(values) for name, values in (good | bad).items()}
    x, table = backend.randn(6, 2, 64), backend.randn(16, 16)

    def step():
        flash_ck.flash_attn_with_kvcache(x, *guarded[:, 1:3], x, x, table, table, causal=True, num_splits=1, **options)

    if checked:
        monkeypatch.setenv("FLASH_CK_CHECK", "1")
        with pytest.raises(ValueError, match=next(iter(bad))):
            step()
    elif backend.has_kernels:
        monkeypatch.setattr(bounds, "check_values", lambda *_, **__: None)
        step()
    else:
        pytest.skip("the torch backend is always behind the check")
    assert (guarded[:, :: 1 if checked else 3] == 7).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rotary_seqlens": torch.zeros(1).int()}, "rotary_seqlens needs rotary_cos"),
        ({"cu_seqlens_k_new": torch.zeros(2).int(), "k": None, "v": None}, "cu_seqlens_k_new needs new keys"),
        ({"cu_seqlens_k_new": torch.zeros(3).int()}, "cu_seqlens_k_new must have shape"),
        ({"cu_seqlens_k_new": torch.zeros(2).int()}, r"k must have shape \(tokens"),
        ({"cu_seqlens_q": torch.zeros(2).int()}, r"q must have shape \(tokens"),
        ({"v": None}, "unless v_cache is a view of k_cache"),
        ({"sm_margin": -1}, "sm_margin must"),
    ],
)
def test_refused_by_name(arguments, message):
    x, caches = torch.ones(1, 1, 1, 8), torch.zeros(2, 1, 4, 1, 8)
    with pytest.raises(ValueError, match=message):
        flash_ck.flash_attn_with_kvcache(x, *caches, **{"k": x, "v": x, "cache_seqlens": 0} | arguments)
    assert not caches.any()


@pytest.mark.core
@pytest.mark.parametrize(("dtype", "d", "dv"), [(torch.int64, 576, None), (torch.int32, 64, 512)])
def test_append_by_slots(backend, dtype, d, dv):
    guarded = [backend.randn(5, 2, 3, dim).transpose(1, 2) for dim in (d, dv or d)]  # pages of 3, head-major
    expected, new = [x.clone() for x in guarded], [backend.randn(6, 2, dim) for dim in (d, dv or d)]
    slots = backend.index([8, -1, 0, 9, torch.iinfo(dtype).max - 2**30 + 2, 4], dtype)
    for cache, x in list(zip(expected, new, strict=True))[: 2 if dv else 1]:
        cache[[3, 1, 2], [2, 0, 1]] = x[[0, 2, 5]]
    strided = torch.stack([slots, slots * 0], -1)[:, 0]
    call = Append(*(x[1:4] for x in guarded), new[0], new[1] if dv else None, None, slot_mapping=strided)
    flash_ck.backends.select(new[0]).append(call, None)
    assert all(map(same_bits, guarded, expected))


def test_sm_margin_takes_units_from_the_splits(backend):
    qkv = backend.qkv(1, 128, 1024, 1 if backend.is_hopper else 2)
    with backend.record() as launched:
        for margin in (0, 10**6):
            verify(backend, *qkv, layouts.cached, train=(), sm_margin=margin)
    assert [each.problem.op for each in launched] == ["splitkv", "fwd"]
