"""All that writes to an argument, compiled, on views. Eager calls, which other tests verify, are the reference."""

import pytest
import torch

import flash_ck
from flash_ck.interface import passes
from tests.support.verify import same_bits


@pytest.fixture(autouse=True)
def nothing_compiled(backend):
    """Nor cached: Inductor's caches do not know when our functionalisation changes."""
    if backend.name.startswith("sim:"):
        pytest.skip("it compiles to the same graph as on the torch backend")
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def assert_as_eager(backend, step, inputs_of, pool_shape, compiler="inductor", dynamic=True):
    """The second call is cut from another layer of the pool. Gives whether the backend saw the pool itself."""
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend=compiler)
    in_place = True
    for layer in (0, 1):
        pool = backend.randn(2, *pool_shape)
        eager_pool = pool.clone()
        expected = step(*inputs_of(eager_pool[layer]))
        assert same_bits(compiled(*inputs_of(pool[layer])), expected) and same_bits(pool, eager_pool)
        seen = [x.untyped_storage().data_ptr() for x in backend.calls[-1][1:3]]
        in_place &= seen == [pool.untyped_storage().data_ptr()] * 2
    return in_place


# How a layer's (2, entries, capacity, heads, 64) is cut: before the compiled function, and inside it.
CACHES = {
    "indexed": (lambda kv: [kv], lambda kv: (kv[0], kv[1])),
    "unbound": (lambda kv: [kv], lambda kv: kv.unbind()),
    "sliced": (lambda kv: [kv[1]], lambda kv: kv[1:, 2:].chunk(2, -2)),
    "retyped": (lambda kv: [kv.view(torch.int16)], lambda kv: [x.view(torch.bfloat16) for x in kv.unbind()]),
    "two inputs": (lambda kv: kv[:, :3].unbind(), lambda k, v: (k, v)),
    "two inputs with spare entries": (lambda kv: kv.unbind(), lambda k, v: (k, v)),
}


@pytest.mark.parametrize(
    ("cut", "compiler", "dynamic", "inference"),
    [
        *((cut, "inductor", True, cut == "unbound") for cut in CACHES if cut != "retyped"),
        ("two inputs with spare entries", "inductor", False, True),
        ("indexed", "aot_eager", True, False),
        ("retyped", "inductor", False, False),
        ("two inputs", "aot_eager", False, False),
    ],
)
def test_append(backend, cut, compiler, dynamic, inference):
    outside, inside = CACHES[cut]

    def step(q, k, v, lengths, *cache):
        return flash_ck.flash_attn_with_kvcache(q, *inside(*cache), k, v, cache_seqlens=lengths)

    new = [*backend.qkv(3, 1, 1, 4, 2 if cut == "sliced" else 4), backend.index([1, 0, 4])]
    with torch.inference_mode(inference):
        in_place = assert_as_eager(backend, step, lambda kv: [*new, *outside(kv)], (2, 5, 7, 4, 64), compiler, dynamic)
    assert in_place or compiler != "inductor" or cut == "retyped"


def append_to(q, k_cache, v_cache, lengths):
    return flash_ck.flash_attn_with_kvcache(q, k_cache, v_cache, q, q, cache_seqlens=lengths)


def test_inputs_that_interleave(backend):
    q, lengths, shape = backend.randn(3, 1, 4, 64), backend.index([1, 0, 4]), (3, 2, 7, 4, 64)
    with torch._inductor.config.patch(fx_graph_cache=True), torch._functorch.config.patch(enable_autograd_cache=True):
        assert assert_as_eager(backend, append_to, lambda kv: [q, *kv.unbind(1), lengths], shape, dynamic=False)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="cut it inside the compiled function"):
        assert_as_eager(backend, append_to, lambda kv: [q, *kv.unbind(1), lengths], shape)


def test_reads_of_a_cache_keep_their_places_among_its_appends(backend):
    """Inductor moves the reads to the end, and appends to copies."""

    def step(q, k_cache, v_cache):
        seen = [v_cache[:, 1:3].float().amax(1, keepdim=True)]
        for length in (1, 2):
            seen.append(flash_ck.flash_attn_with_kvcache(q, k_cache, v_cache, q, length * q, cache_seqlens=length))
            seen.append(v_cache[:, 1:3].float().amax(1, keepdim=True))
        return torch.cat(seen, 1)

    q = backend.randn(3, 1, 4, 64)
    assert_as_eager(backend, step, lambda kv: [q, *kv], (2, 3, 7, 4, 64))


@pytest.mark.parametrize("cut", [lambda outs: outs[1], lambda outs: outs.flatten(0, 1)[2:5]], ids=["indexed", "sliced"])
def test_unified_attention_fills_a_view(backend, cut):
    def step(q, k, v, ends, lengths, table, outs):
        return flash_ck.unified_attention(q, k, v, cut(outs), ends, 2, lengths, 9, None, True, None, table)

    q, (_, k, v) = backend.randn(3, 4, 64), backend.qkv(2, 1, 16, 4)
    tables = [backend.index([0, 1, 3]), backend.index([3, 9]), backend.index([[1], [0]])]
    assert_as_eager(backend, step, lambda outs: [q, k, v, *tables, outs], (2, 3, 4, 64))


def test_the_separate_passes_fill_views(backend):
    def step(q, k, v, buffers):
        call = passes.call_of(q, k, v, (0.0, None, True, -1, -1, 0.0, None))
        out, lse, _, _ = passes.forward(call, out=buffers[1])
        return passes.backward(call, out, lse, q, buffers[2:].unbind(), None, deterministic=True)[-1]

    qkv = backend.qkv(2, 7, 7, 4)
    assert_as_eager(backend, step, lambda buffers: [*qkv, buffers], (5, 2, 7, 4, 64))
