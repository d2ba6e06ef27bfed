"""Head dims above 256, and absorbed MLA: values that are a view of the keys, and `qv`."""

from functools import partial

import pytest
import torch

import flash_ck
from tests.support import layouts
from tests.support.verify import same_bits, verify, verify_result


def latent(backend, batch, queries, keys, heads=4, kv_heads=1, d=576, dv=512):
    """q, k, and a v that equals k's leading columns."""
    q, k, _ = backend.qkv(batch, queries, keys, heads, kv_heads, d)
    return q, k, k[..., :dv].clone()


def with_qv(backend, batch, queries, keys, heads=4, kv_heads=1, d=64, dv=512):
    q, k, v = backend.qkv(batch, queries, keys, heads, kv_heads, d, dv)
    return (q, k, v), backend.randn(batch, queries, heads, dv)


@pytest.mark.core
def test_head_dim_512(backend):
    verify(backend, *backend.qkv(1, 70, 150, 2, 1, d=512), causal=True)


def test_head_dims_that_need_padding(backend):
    used = {"seqused_q": backend.index([33, 5]), "seqused_k": backend.index([2, 140])}
    verify(backend, *backend.qkv(2, 33, 140, 2, 1, d=507, dv=509), layouts.varlen, deterministic=True, **used)


def test_wide_keys_have_a_forward_pass(backend):
    verify(backend, *backend.qkv(1, 20, 70, 2, 1, d=576, dv=512), train=(), causal=True)


def test_values_that_are_the_keys_get_their_own_gradient(backend):
    q, k, _ = (x.requires_grad_() for x in backend.qkv(1, 70, 150, 2, 1, d=512))
    found, expected = (
        torch.autograd.grad(flash_ck.flash_attn_func(q, k, v, causal=True), k, q.detach()) for v in (k, k.clone())
    )
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.02)


@pytest.mark.core
@pytest.mark.parametrize("num_splits", [1, 3])
def test_mla_decoding(backend, num_splits):
    attend = layouts.aliased(partial(layouts.paged, page=64))
    options = {"seqused_k": backend.index([200, 0, 65]), "num_splits": num_splits, "softmax_scale": 0.07}
    verify(backend, *latent(backend, 3, 2, 200, 16), attend, train=(), causal=True, **options)


def test_mla_in_a_mixed_batch(backend):
    used = {"seqused_q": backend.index([1, 40]), "seqused_k": backend.index([90, 47])}
    attend = layouts.aliased(partial(layouts.unified, page=3))
    verify(backend, *latent(backend, 2, 40, 90, 3, d=320, dv=256), attend, train=(), causal=True, **used)


def test_mla_in_an_fp8_cache(backend):
    q, k, v = latent(backend, 2, 1, 100)
    descales = {"k_descale": backend.rand(2, 1) + 0.5, "v_descale": 3.0}
    verify(backend, q, k.to(backend.fp8), v.to(backend.fp8), layouts.aliased(layouts.cached), train=(), **descales)


@pytest.mark.parametrize(("d", "dv", "shared"), [(576, 512, True), (512, 512, True), (256, 128, False)])
def test_a_view_of_the_keys_is_read_once(backend, d, dv, shared):
    with backend.record() as launched:
        verify(backend, *latent(backend, 1, 1, 40, d=d, dv=dv), layouts.aliased(layouts.cached), train=(), num_splits=1)
    problem = launched[-1].problem
    assert (problem.shared_values, problem.head_dim, problem.value_dim) == (shared, d, dv)


@pytest.mark.parametrize("layout", [layouts.dense, layouts.varlen, layouts.paged, layouts.unified])
def test_qv(backend, layout):
    qkv, qv = with_qv(backend, 2, 3, 70)
    used = {"seqused_q": backend.index([3, 1]), "seqused_k": backend.index([70, 17])}
    verify(backend, *qkv, layout, train=(), qv=qv, causal=True, num_splits=1, **used)


def test_qv_that_needs_padding(backend):
    qkv, qv = with_qv(backend, 2, 20, 70, 4, 2, d=12, dv=43)
    verify(backend, *qkv, train=(), qv=qv, softcap=3.0)


def test_qv_in_an_fp8_cache(backend):
    (q, k, v), qv = with_qv(backend, 2, 1, 100)
    descales = dict.fromkeys(("k_descale", "v_descale"), backend.rand(2, 1) + 0.5)
    verify(backend, q, k.to(backend.fp8), v.to(backend.fp8), layouts.cached, train=(), qv=qv, **descales)


@pytest.mark.parametrize("form", ["k alone", "k and v", "qv"])
def test_append_to_a_latent_cache(backend, form):
    q, whole, _ = latent(backend, 2, 2, 40)
    new, cache = backend.randn(2, 2, 1, 576), whole.clone()
    whole[:, 30:32] = new
    options = {"cache_seqlens": 30, "causal": True, "return_lse": True, "num_splits": 1}
    if form == "qv":
        (qv, rotary_q), (v_cache, k_cache), (v, k) = (x.split(512, -1) for x in (q, cache, new))
        results = flash_ck.flash_attn_with_kvcache(rotary_q, k_cache, v_cache, k, v, qv=qv, **options)
    else:
        v = None if form == "k alone" else new[..., :512]
        results = flash_ck.flash_attn_with_kvcache(q, cache, cache[..., :512], new, v, **options)
    assert same_bits(cache, whole)
    verify_result(backend, *results, q, whole[:, :32], whole[:, :32, :, :512], causal=True)


def zeros(dim, trained=False):
    return torch.zeros(1, 2, 1, dim, dtype=torch.bfloat16, requires_grad=trained)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": zeros(577), "k": zeros(577)}, "q must have a head dim from 1 to 576"),
        ({"v": zeros(513)}, "v must have a head dim from 1 to 512"),
        ({"q": zeros(520), "k": zeros(520, True)}, "at most 512 for a backward pass"),
        ({"qv": zeros(64, True)}, "no backward pass with qv"),
        ({"qv": zeros(64), "v": zeros(64, True)}, "no backward pass with qv"),
        ({"qv": zeros(32)}, "qv must have shape"),
        ({"q": zeros(66), "k": zeros(66), "v": zeros(510), "qv": zeros(510)}, "qv and q must have head dims"),
        ({"qv": zeros(64), "k_descale": 2.0}, "with qv, k_descale and v_descale"),
    ],
)
def test_refused_at_the_forward_call(arguments, message, compiled):
    torch.compiler.reset()
    attend = torch.compile(flash_ck.flash_attn_func, backend="eager") if compiled else flash_ck.flash_attn_func
    with pytest.raises(ValueError, match=message):
        attend(**dict.fromkeys("qkv", zeros(64)) | arguments)


def test_one_descale_given_twice_does_not_pass_for_two():
    x, (one, two) = zeros(64), torch.ones(2)
    flash_ck.flash_attn_func(x, x, x, qv=x, k_descale=one, v_descale=one)
    with pytest.raises(ValueError, match="with qv, k_descale and v_descale"):
        flash_ck.flash_attn_func(x, x, x, qv=x, k_descale=one, v_descale=two)


@pytest.mark.parametrize("cut_inside", [True, False])
def test_a_compiled_append_to_a_latent_cache(cut_inside):
    def step(q, cache, latent, new):
        return flash_ck.flash_attn_with_kvcache(
            q, cache, cache[..., :32] if cut_inside else latent, new, cache_seqlens=3
        )

    q, cache, new = (torch.randn(2, tokens, 1, 40) for tokens in (1, 8, 1))
    torch.compiler.reset()
    caches, steps = (cache, cache.clone()), (step, torch.compile(step, fullgraph=True))
    torch.testing.assert_close(*(each(q, x, x[..., :32], new) for each, x in zip(steps, caches, strict=True)))
    assert torch.equal(*caches) and torch.equal(cache[:, 3:4], new)
