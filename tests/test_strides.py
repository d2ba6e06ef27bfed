"""Every tensor is read with its own strides and alignment."""

import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import flash_ck
from tests.support import layouts
from tests.support.verify import verify, verify_result


def stored_as(*order):
    """The same values, with the axes in this order in memory."""
    return lambda x: x.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def inside(x, margin=0, step=1):
    """The same values, `margin` elements into each row of a buffer of NaN, and `step` apart."""
    buffer = x.new_full((*x.shape[:-1], x.shape[-1] * step + 8), math.nan)
    return buffer[..., margin::step][..., : x.shape[-1]].copy_(x)


LAYOUTS = {
    "head-major": stored_as(0, 2, 1, 3),
    "sequence-first": stored_as(1, 0, 2, 3),
    "column-major": stored_as(0, 2, 3, 1),
    "every other channel": lambda x: inside(x, step=2),
    "misaligned": lambda x: inside(x, margin=1),
    "expanded over heads": lambda x: x[:, :, :1].expand(x.shape),
    "expanded over the batch": lambda x: x[:1].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_one_tensor_at_a_time(backend, name, layout):
    tensors = {key: backend.randn(2, 33, 2, 64) for key in ("q", "k", "v", "dout")}
    verify(backend, **{**tensors, name: LAYOUTS[layout](tensors[name])}, causal=True)


@pytest.mark.parametrize("keys", [200, pytest.param(264, marks=pytest.mark.core)])
def test_column_major_values_across_tiles(backend, keys):
    q, k, v = backend.qkv(2, 70, keys)
    v = LAYOUTS["column-major"](v)
    v[1, 131:] = math.nan
    used = backend.index([keys, 131])
    verify(backend, q, k, v, lambda v, laid_out=v, **rest: layouts.dense(v=laid_out, **rest), train=(), seqused_k=used)


# Head dim, whether the cache is fp8, and the layouts of k and v.
AWKWARD_CACHES = {
    "head dim 100": (100, False, None, None),
    "head dim 50": (50, False, None, None),
    "fp8, head dim 72": (72, True, None, None),
    "fp8, head dim 35": (35, True, None, None),
    "column-major values": (64, False, None, "column-major"),
    "fp8, column-major values": (64, True, None, "column-major"),
    "misaligned keys": (64, False, "misaligned", None),
}


@pytest.mark.parametrize(
    ("kind", "paged", "queries"),
    [
        pytest.param("head dim 100", True, 1, marks=pytest.mark.core),
        *((kind, True, 1) for kind in list(AWKWARD_CACHES)[1:]),
        ("head dim 100", False, 70),
        ("fp8, column-major values", False, 3),
    ],
)
def test_a_cache_is_never_copied(backend, kind, paged, queries):
    d, fp8, *layouts_of = AWKWARD_CACHES[kind]
    q, *live = backend.qkv(2, queries, 96, 4, 2, d)
    live = [x.to(backend.fp8) if fp8 else x for x in live]
    pools = [x.new_full((400, 96, 2, d), math.nan) for x in live]
    entries = backend.index([311, 7])
    for pool, x in zip(pools, live, strict=True):
        pool[311], pool[7] = x
    where = {"cache_batch_idx": entries}
    if paged:
        pools = [pool.view(-1, 16, 2, d) for pool in pools]
        where = {"block_table": 6 * entries[:, None] + backend.index(range(6))}
    pools = [LAYOUTS[layout](pool) if layout else pool for pool, layout in zip(pools, layouts_of, strict=True)]

    options = {"seqused_k": backend.index([96, 75]), "causal": True}
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        results = layouts.cached(q, *pools, **where, **options)
    verify_result(backend, *results, q, *live, **options)
    largest = max(max(event.cpu_memory_usage, event.device_memory_usage) for event in seen.events())
    assert results[0].nbytes <= largest < pools[0].nbytes / 8


def test_dout_of_a_sum(backend):
    q, k, v = backend.qkv(2, 33, 33)
    verify(backend, q, k, v, dout=q.new_ones(()).expand(q.shape), causal=True)


def test_cut_from_one_projection(backend):
    q, k, v = backend.randn(2, 33, 4 * 256).unflatten(-1, (4, 256)).split([2, 1, 1], 2)
    verify(backend, q, k, v, causal=True)


def test_each_input_misaligned_differently(backend):
    verify(backend, *(inside(x, margin) for margin, x in enumerate(backend.qkv(1, 64, 64, 4), 1)), causal=True)


@pytest.mark.parametrize("layout", ["column-major", "misaligned", "every other channel"])
def test_bias(backend, layout):
    bias = backend.randn(2, 2, 70, 136)
    bias = stored_as(0, 1, 3, 2)(bias) if layout == "column-major" else LAYOUTS[layout](bias)
    verify(backend, *backend.qkv(2, 70, 136), bias=bias, causal=True)


def test_small_tensors(backend):
    slopes, sink = inside(backend.rand(2, 2), step=3), inside(backend.rand(2), step=3)
    verify(backend, *backend.qkv(2, 33, 33), alibi_slopes=slopes, learnable_sink=sink, causal=True)


@pytest.mark.parametrize("hooks", ["save_on_cpu", "transposing"])
def test_saved_tensor_hooks_may_change_the_layout(backend, hooks):
    def transposed(x):
        return stored_as(*reversed(range(x.dim())))(x.detach())

    def attend(**arguments):
        graph = torch.autograd.graph
        with graph.save_on_cpu() if hooks == "save_on_cpu" else graph.saved_tensors_hooks(transposed, lambda x: x):
            return layouts.dense(**arguments)

    bias = backend.randn(1, 1, 1, 361).expand(1, 4, 1, 361)
    verify(backend, *backend.qkv(1, 20, 361, 4), attend, bias=bias, causal=True)


def test_packed_gradient_is_written_in_place(backend):
    qkv = backend.randn(1, 9, 3, 2, 64).requires_grad_()
    out = flash_ck.flash_attn_qkvpacked_func(qkv, causal=True)
    with profile(activities=[ProfilerActivity.CPU]) as seen:
        out.backward(out.detach())
    assert not {"aten::stack", "UnbindBackward0"} & {event.name for event in seen.events()}
    assert qkv.grad.isfinite().all()
