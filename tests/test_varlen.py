"""Sequences laid end to end."""

from functools import partial

import pytest
import torch

import flash_ck
from tests.support import layouts
from tests.support.verify import verify

core, gpu = pytest.mark.core, pytest.mark.gpu


def verify_varlen(backend, queries, keys, attend=layouts.varlen, heads=2, kv_heads=1, d=64, **options):
    qkv = backend.qkv(len(queries), max(queries), max(keys), heads, kv_heads, d)
    return verify(backend, *qkv, attend, seqused_q=backend.index(queries), seqused_k=backend.index(keys), **options)


@pytest.mark.cdna
@pytest.mark.timeout(300)  # empty sequences have hung other libraries
@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"causal": True}, marks=core), {"window_size": (33, 5), "diagonal": "top_left"}],
    ids=str,
)
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        ([130, 1, 0, 77, 257], [130, 200, 5, 31, 260]),
        ([0, 0, 3, 5], [0, 4, 0, 5]),
    ],
    ids=["ragged", "empty"],
)
def test_lengths(backend, queries, keys, options):
    verify_varlen(backend, queries, keys, through_lse=True, **options)


@gpu
@pytest.mark.parametrize("d", [64, 128])
def test_many_long_sequences(backend, d):
    queries, keys = torch.randint(700, (2, 8)).tolist()
    verify_varlen(backend, queries, keys, heads=4, kv_heads=2, d=d, causal=True)


def test_more_sequences_than_lanes(backend):
    queries, keys = torch.randint(4, (2, 70)).tolist()
    verify_varlen(backend, queries, keys, heads=1, causal=True)


def test_no_sequences(backend):
    q, k, v = (x[0].requires_grad_() for x in backend.qkv(1, 3, 3))
    out = flash_ck.flash_attn_varlen_func(q, k, v, backend.index([0]), backend.index([0]), 0, 0)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v))))


def test_grouped_heads_with_single_and_missing_queries(backend):
    verify_varlen(backend, [0, 1, 0, 1], [0, 3, 0, 5], heads=9, kv_heads=3, causal=True)


@pytest.mark.parametrize("d", [72, 104])
def test_head_dim_tails_leave_neighbours_intact(backend, d):
    verify_varlen(backend, [90, 40], [90, 40], heads=3, kv_heads=3, d=d, causal=True)


@pytest.mark.parametrize("max_seqlen", [0, 1, 64, 2**40, torch.tensor(300)], ids=repr)
def test_max_seqlen_is_only_a_hint(backend, max_seqlen):
    verify_varlen(backend, [300, 9], [300, 40], partial(layouts.varlen, max_seqlens=[max_seqlen] * 2), causal=True)


@pytest.mark.parametrize("kind", ["int64", "strided"])
def test_index_tensor_kinds(backend, kind):
    def attend(q, k, v, seqused_q, seqused_k, **options):
        def convert(x):
            return x.long() if kind == "int64" else torch.stack([x, -x], 1)[:, 0]

        slots = [convert(backend.index([0, 1, 2]) * x.shape[1]) for x in (q, k)]
        used = {"seqused_q": convert(seqused_q), "seqused_k": convert(seqused_k)}
        tokens = [x.flatten(0, 1) for x in (q, k, v)]
        out, lse = flash_ck.flash_attn_varlen_func(*tokens, *slots, 70, 140, return_lse=True, **used, **options)
        return out.view(q.shape), lse.unflatten(1, (2, -1)).transpose(0, 1)

    verify_varlen(backend, [3, 70], [140, 66], attend, causal=True)


@pytest.mark.parametrize("packing", ["kv", "qkv"])
def test_packed(backend, packing, monkeypatch):
    def through_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_q, max_k, **options):
        if packing == "qkv":
            return flash_ck.flash_attn_varlen_qkvpacked_func(torch.stack([q, k, v], 1), cu_seqlens_q, max_q, **options)
        lengths = (cu_seqlens_q, cu_seqlens_k, max_q, max_k)
        return flash_ck.flash_attn_varlen_kvpacked_func(q, torch.stack([k, v], 1), *lengths, **options)

    monkeypatch.setattr(flash_ck, "flash_attn_varlen_func", through_packed)
    verify_varlen(backend, [140, 7], [140, 7] if packing == "qkv" else [9, 150], kv_heads=2, causal=True)


def test_deterministic(backend):
    verify_varlen(backend, [130, 0, 200], [270, 5, 140], window_size=(64, 0), deterministic=True)


def test_deterministic_with_more_sequences_than_threads(backend):
    queries, keys = torch.randint(3, (2, 300)).tolist()
    attend = partial(layouts.varlen, max_seqlens=(300, 300))  # or one kernel would do it all, and wait for nothing
    verify_varlen(backend, queries, keys, attend, heads=1, deterministic=True)
