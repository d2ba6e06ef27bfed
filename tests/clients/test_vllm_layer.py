"""What the vLLM backend does with vLLM's tensors. These need no vLLM, so they run on every backend and on a GPU."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from flash_ck.backends.kernels.devices import Device
from flash_ck.integrations._vllm.cache import Cache, LatentCache
from flash_ck.integrations._vllm.layer import Layer
from flash_ck.integrations._vllm.step import Step
from flash_ck.integrations._vllm.warm_up import Shape, warm_up
from flash_ck.rtc import variants
from tests.support import reference, tolerance
from tests.support.verify import same_bits

HEADS, KV_HEADS, DIM, BLOCK, BLOCKS = 4, 2, 64, 16, 40
# The orders in memory of layers, blocks, heads, a block's tokens, and columns.
LAYOUTS = ("LBNHC", "LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
# Each request's new tokens and all its tokens: a prefill, a decode, a later chunk, and speculative tokens.
MIXED = ([70, 1, 37, 4], [70, 150, 101, 129])


def empty_cache(backend, layout="LBNHC", fp8=None, value_dim=DIM):
    """The second layer of two, and all the memory, which holds NaN."""
    sizes = {"L": 2, "B": BLOCKS, "H": KV_HEADS, "N": BLOCK, "C": DIM + value_dim}
    memory = torch.full([sizes[axis] for axis in layout], math.nan, device=backend.device).to(fp8 or torch.bfloat16)
    memory = (memory.view(torch.uint8) if fp8 else memory).permute([layout.index(axis) for axis in sizes])
    return Cache(memory[1], DIM, fp8), memory


def quantised(x, descale, fp8):
    largest = torch.finfo(fp8).max
    return (x.float() / descale.view(-1, 1)).clamp(-largest, largest).to(fp8)


def packed(x, starts, ends, tokens):
    """Those tokens of each row, end to end, and then NaN."""
    rows = torch.cat([row[start:end] for row, start, end in zip(x, starts, ends, strict=True)])
    return torch.cat([rows, rows.new_full((tokens - len(rows), *rows.shape[1:]), math.nan)])


def step_of(backend, queries, keys, tokens, requests, causal=True):
    """Padded to so many tokens and requests, as for a graph. Each request has ten blocks; block 0 is vLLM's."""
    table = torch.zeros(requests, 10, dtype=torch.int32)
    table[:4].view(-1)[:-1] = 1 + torch.randperm(BLOCKS - 1, generator=torch.Generator().manual_seed(0))
    places = [(n, at) for n, end in enumerate(keys) for at in range(end - queries[n], end)]
    slots = [int(table[n, at // BLOCK]) * BLOCK + at % BLOCK for n, at in places] + [-1] * (tokens - len(places))
    idle = [0] * (requests - len(queries))
    offsets, lengths = backend.index([0, *itertools.accumulate(queries + idle)]), backend.index(keys + idle)
    table, slots = table.to(backend.device), backend.index(slots, torch.int64)
    return Step(tokens, max(queries), max(keys), offsets, lengths, table, slots, causal)


def fill(backend, cache, k, v, keys, descales=(None, None)):
    slots = step_of(backend, keys, keys, sum(keys), 4).slot_mapping
    cache.store(*(packed(x, [0] * len(keys), keys, sum(keys)) for x in (k, v)), slots, *descales)


def kernels(solutions):
    return {kernel.source for solution in solutions for kernel in variants.launched_by(solution)}


def assert_right(backend, out, q, k, v, queries, keys, **options):
    """`out` is packed, and the inputs are not."""
    options |= {"seqused_q": backend.index(queries), "seqused_k": backend.index(keys)}
    exact, plain = (reference.attention(q, k, v, dtype, **options) for dtype in (torch.float64, q.dtype))
    least = tolerance.floor(exact.out, tolerance.out_terms(exact), q.dtype)
    exact, plain, least = (packed(x, [0] * len(q), queries, sum(queries)) for x in (exact.out, plain.out, least))
    tolerance.assert_within("out", out[: sum(queries)], exact, plain, tolerance.FORWARD_FACTOR, least)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_fp8", [False, True], ids=["bf16", "fp8"])
def test_a_store_changes_its_slots_and_nothing_else(backend, layout, is_fp8):
    fp8 = backend.fp8 if is_fp8 else None
    cache, memory = empty_cache(backend, layout, fp8)
    slots = [17, -1, BLOCK * BLOCKS - 1, 31, 32, -1, 200]
    k, v = backend.randn(len(slots) + 2, 2, KV_HEADS, DIM).unbind(1)  # the last two tokens have no slots
    descales = (backend.rand(KV_HEADS) / 100 + 0.002, backend.rand(1)[0] + 0.5) if fp8 else (None, None)
    rows = [quantised(x, by, fp8).view(torch.uint8) if fp8 else x for x, by in zip((k, v), descales, strict=True)]
    expected = memory.clone()
    for token, slot in enumerate(slots):
        if slot >= 0:
            expected[1, slot // BLOCK, :, slot % BLOCK] = torch.cat([row[token] for row in rows], -1)

    cache.store(k, v, backend.index(slots, torch.int64), *descales)
    assert same_bits(memory, expected)


@pytest.mark.parametrize("num_splits", [0, 1])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 21])
def test_a_padded_mixed_step(backend, window, causal, num_splits):
    (queries, keys), (q, k, v) = MIXED, backend.qkv(4, 70, 150, HEADS, KV_HEADS)
    cache, _ = empty_cache(backend, "LBHNC")
    fill(backend, cache, k, v, keys)
    tokens = packed(q, [0] * 4, queries, 120)
    out = torch.full_like(tokens, math.nan)
    step = step_of(backend, queries, keys, 116, 6, causal)
    Layer(0.2, window, num_splits=num_splits).attend(tokens, cache, out, step, None, None)
    band = {"causal": causal, "window_size": (20, 20) if window else (-1, -1)}
    assert_right(backend, out, q, k, v, queries, keys, softmax_scale=0.2, **band)
    assert not out[sum(queries) : 116].any()


def test_every_feature_over_an_fp8_cache_with_narrower_values(backend):
    queries, keys = [3, 1], [70, 150]
    q, k, v = backend.qkv(2, 3, 150, HEADS, KV_HEADS, dv=32)
    cache, _ = empty_cache(backend, fp8=backend.fp8, value_dim=32)
    k_descale, v_descale = descales = backend.rand(2, KV_HEADS) / 10 + 0.05
    fill(backend, cache, k, v, keys, descales)
    slopes, sinks = backend.rand(HEADS) / 10, backend.randn(HEADS) + 2
    sinks[1] = -math.inf  # as vLLM pads them
    out = q.new_empty(4, HEADS, 32)
    layer = Layer(0.2, 50, 3.0, slopes, sinks)
    layer.attend(packed(q, [0, 0], queries, 4), cache, out, step_of(backend, queries, keys, 4, 4), *descales)
    assert_right(
        backend, out, q, quantised(k, k_descale, backend.fp8), quantised(v, v_descale, backend.fp8), queries, keys,
        softmax_scale=0.2, causal=True, window_size=(49, 0), softcap=3.0, alibi_slopes=slopes, learnable_sink=sinks,
        k_descale=k_descale, v_descale=v_descale,
    )  # fmt: skip


@pytest.mark.parametrize("rotary", [64, 0])
def test_a_latent_cache(backend, rotary):
    (queries, keys), (q, k, _) = ([3, 1], [70, 150]), backend.qkv(2, 3, 150, HEADS, 1, 512 + rotary)
    cache = LatentCache(k.new_full((BLOCKS, BLOCK, 512 + rotary), math.nan), 512)
    fill(backend, cache, k[..., :512], k[..., 512:], keys)
    out = q.new_empty(4, HEADS, 512)
    Layer(0.05).attend(packed(q, [0, 0], queries, 4), cache, out, step_of(backend, queries, keys, 4, 4), None, None)
    assert_right(backend, out, q, k, k[..., :512], queries, keys, softmax_scale=0.05, causal=True)


@pytest.mark.parametrize("window", [None, 9])
def test_an_encoder(backend, window):
    lengths, (q, k, v) = [70, 1, 37], backend.qkv(3, 70, 70, HEADS, KV_HEADS)
    tokens = [packed(x, [0] * 3, lengths, 120) for x in (q, k, v)]
    out = torch.empty_like(tokens[0])
    Layer(0.2, window).encode(*tokens, out, step_of(backend, lengths, lengths, 112, 4, causal=False))
    assert_right(backend, out, q, k, v, lengths, lengths, softmax_scale=0.2, window_size=(8, 8) if window else (-1, -1))


@pytest.mark.parametrize("window", [None, 21])
def test_an_invariant_request_has_the_same_bits_however_it_is_scheduled(backend, window):
    q, k, v = backend.qkv(2, 100, 100, HEADS, KV_HEADS)
    cache, _ = empty_cache(backend)
    fill(backend, cache, k, v, [100, 100])

    def run(starts, ends):
        queries = [end - start for start, end in zip(starts, ends, strict=True)]
        tokens = packed(q[: len(ends)], starts, ends, sum(queries))
        out = torch.empty_like(tokens)
        step = step_of(backend, queries, ends, len(tokens), 4)
        Layer(0.2, window, num_splits=1).attend(tokens, cache, out, step, None, None)
        return out[: queries[0]]

    pieces = [run([0, 99], [3, 100]), run([3, 0], [90, 20]), run([90, 5], [99, 50]), run([99], [100])]
    assert same_bits(torch.cat(pieces), run([0], [100]))


def test_one_step_serves_whatever_its_buffers_are_refilled_with(backend):
    """As a graph does, which is captured with no slots and one token to a request. On a GPU this is one."""
    (queries, keys), (q, k, v) = MIXED, backend.qkv(4, 70, 150, HEADS, KV_HEADS)
    cache, _ = empty_cache(backend)
    cached = [end - new for end, new in zip(keys, queries, strict=True)]
    fill(backend, cache, k, v, cached)
    new_k, new_v = (packed(x, cached, keys, 120) for x in (k, v))
    tokens = packed(q, [0] * 4, queries, 120)
    out = torch.empty_like(tokens)
    step = replace(step_of(backend, [1] * 4, [1] * 4, 120, 6), max_query_len=120, max_seq_len=160)
    step.slot_mapping.fill_(-1)

    def run():
        cache.store(new_k, new_v, step.slot_mapping, None, None)
        Layer(0.2).attend(tokens, cache, out, step, None, None)

    if backend.is_gpu:
        replay = backend.capture(run)[0].replay
    else:
        (replay := run)()
    real = step_of(backend, queries, keys, 120, 6)
    for name in ("query_start_loc", "seq_lens", "block_table", "slot_mapping"):
        getattr(step, name).copy_(getattr(real, name))
    replay()
    assert_right(backend, out, q, k, v, queries, keys, softmax_scale=0.2, causal=True)


def loaded_by_warm_up(layer, block_size, most_queries, backend, monkeypatch):
    sources, load = set(), Device.load

    def noting(device, kernels, what):
        sources.update(kernel.source for kernel in kernels)
        return load(device, kernels, what)

    with monkeypatch.context() as patch, backend.record():
        patch.setattr(Device, "load", noting)
        warm_up(layer, Shape(HEADS, KV_HEADS, DIM, DIM, torch.bfloat16, None, block_size), most_queries, backend.device)
    return sources


@pytest.mark.parametrize("num_splits", [0, 1])
def test_no_step_needs_a_kernel_that_the_warm_up_has_not_loaded(backend, num_splits, monkeypatch):
    layer, (cache, _) = Layer(0.2, num_splits=num_splits), empty_cache(backend)
    warmed = loaded_by_warm_up(layer, BLOCK, 150, backend, monkeypatch)
    with backend.record() as served:
        for queries in ([1], [1] * 4, [3, 3], [7], [12, 1], [40], [150], [130, 1, 2]):
            for longest in (150, 2**17):  # a graph is captured with the model's limit
                step = step_of(backend, queries, queries, sum(queries), 4)
                table = torch.nn.functional.pad(step.block_table, (0, longest // BLOCK))
                q = backend.randn(sum(queries), HEADS, DIM)
                step = replace(step, max_seq_len=longest, block_table=table)
                layer.attend(q, cache, torch.empty_like(q), step, None, None)
    assert served and kernels(served) <= warmed


def test_an_encoders_warm_up_covers_many_short_sequences(backend, monkeypatch):
    warmed = loaded_by_warm_up(Layer(0.2), None, 1, backend, monkeypatch)
    with backend.record() as served:
        for length in (5, 40, 100):
            q, k, v = (x[0] for x in backend.qkv(1, length, length, HEADS, KV_HEADS))
            offsets = backend.index([0] + [length] * 1000)
            Layer(0.2).encode(q, k, v, torch.empty_like(q), Step(length, length, length, offsets, *[None] * 3, False))
    assert served and kernels(served) <= warmed
