"""torch.vmap, and the derivatives that are refused."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacrev, jvp, vjp, vmap

import flash_ck
from flash_ck.integrations import sdpa
from tests.support import layouts, reference
from tests.support.verify import verify, verify_result

SAMPLES = 3


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64) + 0.5


def with_tables(attend):
    def with_mods(table, **arguments):
        return attend(score_mod=lambda s, b, h, i, j: s * table[h, j] + (b + 1) * (i - j) / 8, **arguments)

    return with_mods


def exact(**arguments):
    return reference.attention(dtype=torch.float64, **arguments)[:2]


def draws(mapped, makers):
    """The arguments under vmap, with the samples on axis 1 where there is one; their axes; and each sample's."""
    shared = {name: make() for name, make in makers.items()}
    samples = [shared | {name: makers[name]() for name in mapped} for _ in range(SAMPLES)]
    dims = {name: min(x.dim() - 1, 1) if name in mapped else None for name, x in shared.items()}
    return shared | {name: torch.stack([x[name] for x in samples], dims[name]) for name in mapped}, dims, samples


def by_sample(function, samples):
    return torch.utils._pytree.tree_map(lambda *x: torch.stack(x), *map(function, samples))


def with_gradients(attend, trained):
    def run(arguments):
        def loss(leaves):
            out, lse = attend(**arguments | leaves)
            return out.square().sum() + lse.nan_to_num(0, 0, 0).sin().sum(), (out, lse)

        return grad(loss, has_aux=True)({name: arguments[name] for name in trained})

    return run


DENSE = {
    "q": lambda: randn(2, 5, 4, 8),
    "k": lambda: randn(2, 7, 2, 8),
    "v": lambda: randn(2, 7, 2, 6),
    "bias": lambda: randn(4, 1, 7),
    "learnable_sink": lambda: randn(4),
    "attn_mask": lambda: torch.rand(2, 1, 5, 7) < 0.8,
    "alibi_slopes": lambda: torch.rand(4),
    "seqused_k": lambda: torch.randint(8, (2,)),
    "table": lambda: randn(4, 7),
}
TRAINED = ("q", "k", "v", "bias", "learnable_sink")


@pytest.mark.parametrize(
    ("mapped", "launches"),
    [*(([name], 1) for name in DENSE), (TRAINED, 1), (DENSE.keys() - {"learnable_sink"}, 1), (DENSE, SAMPLES)],
    ids=[*DENSE, "trained", "all but the sink", "all"],
)
def test_each_samples_results_and_gradients(use_backend, mapped, launches):
    backend, (arguments, dims, samples) = use_backend("torch"), draws(mapped, DENSE)
    found = vmap(with_gradients(with_tables(layouts.dense), TRAINED), (dims,))(arguments)
    torch.testing.assert_close(found, by_sample(with_gradients(with_tables(exact), TRAINED), samples))
    assert len(backend.calls) == launches


@pytest.mark.parametrize("mapped", [["q"], ["k", "v", "bias"], ["learnable_sink", "table"]], ids=str)
def test_an_ordinary_backward_pass_sums_over_the_samples(mapped):
    arguments, dims, _ = draws(mapped, DENSE)
    leaves, gradients = [arguments[name].requires_grad_() for name in TRAINED], []
    for attend in (layouts.dense, exact):
        out, _ = vmap(lambda x, attend=attend: with_tables(attend)(**x), (dims,))(arguments)
        gradients.append(torch.autograd.grad(out.square().sum(), leaves))
    torch.testing.assert_close(*gradients)


def offsets():
    return torch.randint(1, 4, (3,)).cumsum(0).sub(1).index_fill(0, torch.tensor(0), 0)


def varlen(q, k, v, cu_q, cu_k, **options):
    return flash_ck.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 9, 9, causal=True, return_lse=True, **options)


def exact_varlen(q, k, v, cu_q, cu_k, bias, **options):
    """Each sequence is a batch entry, which is rolled to start at token 0 and back."""

    def rolled(x, axis, by):
        return x.index_select(axis, (torch.arange(x.shape[axis]) + by) % x.shape[axis])

    inputs = [(q, 0, cu_q), (k, 0, cu_k), (v, 0, cu_k), (bias, 1, cu_q)]
    q, k, v, bias = (torch.stack([rolled(x, axis, n) for n in starts[:-1]]) for x, axis, starts in inputs)
    results = exact(q=q, k=k, v=v, bias=bias, seqused_q=cu_q.diff(), seqused_k=cu_k.diff(), causal=True, **options)
    out, lse = (torch.stack([rolled(y, axis, -cu_q[b]) for b, y in enumerate(x)]) for axis, x in enumerate(results))
    return out.sum(0), lse.amax(0)


@pytest.mark.parametrize("mapped", [["q"], ["k", "bias"], ["cu_q", "cu_k", "table"], ["learnable_sink"]], ids=str)
def test_varlen_with_dead_tokens_after_each_sample(use_backend, mapped):
    makers = {name: lambda: randn(9, 4, 8) for name in "qkv"} | {"cu_q": offsets, "cu_k": offsets}
    makers |= {"bias": lambda: randn(4, 1, 9), "learnable_sink": DENSE["learnable_sink"], "table": lambda: randn(4, 9)}
    backend, (arguments, dims, samples) = use_backend("torch"), draws(mapped, makers)
    found = vmap(with_gradients(with_tables(varlen), TRAINED), (dims,))(arguments)
    torch.testing.assert_close(found, by_sample(with_gradients(with_tables(exact_varlen), TRAINED), samples))
    assert len(backend.calls) == 1


@pytest.mark.parametrize("mapped", [["q", "lengths"], ["cache", "index"]], ids=str)
@pytest.mark.parametrize("kind", ["plain", "cache_batch_idx", "block_table", "varlen", "unified"])
def test_caches(use_backend, kind, mapped):
    def attend(q, cache, index, lengths):
        cu_q, cu_k = torch.tensor([0, 3, 6]), layouts.cumulative(lengths)
        if kind == "unified":
            call = (q.flatten(0, 1), cache, cache, None, cu_q, 3, lengths, 4, None, False, None, index[:, None])
            return flash_ck.unified_attention(*call).view_as(q)
        if kind == "varlen":
            call = (q.flatten(0, 1), cache, cache, cu_q, cu_k, 3, 4)
            return flash_ck.flash_attn_varlen_func(*call, block_table=index[:, None]).view_as(q)
        options = {"plain": {}, "cache_batch_idx": {kind: index}, "block_table": {kind: index[:, None]}}[kind]
        return flash_ck.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=lengths, **options)

    def gathered(q, cache, index, lengths):
        cache = cache[:2] if kind == "plain" else cache[index]
        return exact(q=q, k=cache, v=cache, seqused_k=lengths)[0]

    makers = {"q": lambda: randn(2, 3, 2, 8), "cache": lambda: randn(5, 4, 2, 8)}
    makers |= {"index": lambda: torch.randint(5, (2,)), "lengths": lambda: torch.randint(5, (2,))}
    backend, (arguments, dims, samples) = use_backend("torch"), draws(mapped, makers)
    found = vmap(lambda x: attend(**x), (dims,))(arguments)
    torch.testing.assert_close(found, by_sample(lambda x: gathered(**x), samples))
    (call,) = backend.calls
    assert "cache" in mapped or call.k.data_ptr() == arguments["cache"].data_ptr(), "a shared cache was copied"


def test_the_kernels_take_what_the_samples_share(backend):
    """One sequence of keys, which reaches them with a stride of 0; and in the backward pass, one `out` and LSE."""
    q, k, v = (x + 0.5 for x in backend.qkv(SAMPLES, 40, 70))

    def attend(q, k, v):
        out, lse = vmap(layouts.dense, (0, None, None))(q[:, None], k[:1], v[:1])
        return out[:, 0], lse[:, 0]

    verify_result(backend, *attend(q, k, v), q, k[:1].expand_as(k), v[:1].expand_as(v))
    douts, (_, pullback) = torch.randn_like(q)[:, None], vjp(flash_ck.flash_attn_func, q[:1], k[:1], v[:1])

    class Known(torch.autograd.Function):
        forward = staticmethod(lambda ctx, *inputs: layouts.dense(*inputs))
        backward = staticmethod(lambda ctx, *_: tuple(x[:, 0] for x in vmap(pullback)(douts)))

    inputs = (x[:1].expand_as(x) for x in (q, k, v))
    verify(backend, *inputs, lambda q, k, v: Known.apply(q, k, v), dout=douts[:, 0])


def test_nested_maps_and_jacobians():
    def attend(function, q, kv):
        return function(q=q, k=kv, v=kv, mask_mod=lambda b, h, i, j: j <= i + b)[0]

    q, kv = randn(3, 2, 2, 2, 4), randn(2, 2, 3, 1, 4)
    nested = vmap(vmap(jacrev(attend, (1, 2)), (None, 0, None)), (None, None, 0))
    torch.testing.assert_close(nested(layouts.dense, q, kv), nested(exact, q, kv))


def test_a_jacobian_keeps_the_dropout_of_its_forward_pass():
    def attend(x):
        torch.manual_seed(1)
        return flash_ck.flash_attn_func(x, x, x, 0.5)

    x = randn(1, 3, 2, 2)
    torch.testing.assert_close(jacrev(attend)(x), torch.autograd.functional.jacobian(attend, x))


def test_combine():
    def merged(out, lse):
        return (lse.softmax(0).mT[..., None] * out).sum(0), lse.logsumexp(0)

    arguments, dims, _ = draws(["lse"], {"out": lambda: randn(4, 2, 5, 3, 8), "lse": lambda: randn(4, 2, 3, 5)})
    functions = (lambda out, lse: flash_ck.flash_attn_combine(out, lse), merged)
    torch.testing.assert_close(*(vmap(with_gradients(f, ("out", "lse")), (dims,))(arguments) for f in functions))


def test_sdpa_with_one_query_for_all_samples():
    q, kv = randn(2, 2, 5, 8), randn(SAMPLES, 2, 2, 7, 8)
    out = vmap(lambda kv: sdpa.scaled_dot_product_attention(q, kv, kv, scale=1).view(-1))(kv)
    torch.testing.assert_close(out, ((q @ kv.mT).softmax(-1) @ kv).flatten(1))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_randomness(randomness):
    """v is the identity, so the output shows which scores were kept, and dv which ones the backward pass kept."""

    def attend(q):
        results, pullback, random_bytes = vjp(lambda v: with_bytes(q, v), identity, has_aux=True)
        return results, pullback(identity)[0], random_bytes

    def with_bytes(q, v):
        return flash_ck.flash_attn_func(q, q, v, 0.5, return_attn_probs=True)[::2]

    q, identity = torch.zeros(SAMPLES, 2, 16, 1, 16), torch.eye(16)[:, None].repeat(2, 1, 1, 1)
    out, dv, random_bytes = (x.squeeze() for x in vmap(attend, randomness=randomness)(q))
    assert torch.equal(out, (random_bytes <= 127) / 8) and torch.equal(dv, out.mT)
    assert len(out.flatten(0, 1).unique(dim=0)) == (2 if randomness == "same" else 2 * SAMPLES)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(attend)(q)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch 2.11")
def test_samples_have_their_own_dropout_under_a_memory_budget():
    attend = vmap(lambda v: flash_ck.flash_attn_func(q, q, v, 0.5).clone(), randomness="different")
    q, v = torch.zeros(1, 16, 1, 16), torch.eye(16)[:, None].repeat(SAMPLES, 1, 1, 1, 1).requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        out = torch.compile(lambda v: attend(v), fullgraph=True, backend="aot_eager")(v)
        out.backward(v.detach())
    assert len(out.unique(dim=0)) == SAMPLES and torch.equal(v.grad.squeeze().mT, out.squeeze())


def test_compiled_with_sizes_that_vary(use_backend):
    def loss(attend, q, kv):
        return attend(q=q, k=kv, v=kv, causal=True)[0].square().sum()

    torch.compiler.reset()
    function = vmap(grad(loss, (1, 2)), (None, 0, None))
    compiled = torch.compile(
        lambda q, kv: function(layouts.dense, q, kv), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for samples, length in ((3, 5), (6, 9)):
        q, kv = randn(samples, 2, length, 4, 8), randn(2, length, 4, 8)
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(compiled(q, kv), function(exact, q, kv))


def test_what_vmap_refuses():
    x, learned = randn(SAMPLES, 1, 4, 2, 8), randn(SAMPLES, 2, 4).requires_grad_()
    cache = x.clone()
    with pytest.raises(NotImplementedError, match=r"flash_ck.*vmap.*writes to a cache"):
        vmap(lambda x, cache: flash_ck.flash_attn_with_kvcache(x, cache, cache, -x, -x, cache_seqlens=0))(x, cache)
    assert torch.equal(cache, x)
    with pytest.raises(ValueError, match=r"gradient.*pass it as `bias`"):
        vmap(lambda x, table: with_tables(layouts.dense)(table, q=x, k=x, v=x)[0])(x, learned).sum().backward()


def total(x):
    return flash_ck.flash_attn_func(x, x, x).sum()


def dual(function):
    def run(x):
        with forward_ad.dual_level():
            return function(forward_ad.make_dual(x, x))

    return run


def tangent(function):
    return lambda x: jvp(function, (x,), (x,))


def scaled_by(x):
    q = torch.ones(x.shape, dtype=x.dtype)
    return flash_ck.flash_attn_func(q, q, q, score_mod=lambda s, b, h, i, j: s * x[b, j, h, 0])


FORWARD_MODE = {
    "over grad": tangent(grad(total)),
    "hessian": hessian(total),
    "captured": dual(scaled_by),
    "cache": tangent(lambda x: flash_ck.flash_attn_with_kvcache(x, x, x)),
    "combine": dual(lambda x: flash_ck.flash_attn_combine(x[None], x[None, ..., 0].mT)),
    "cotangent": dual(lambda x: vjp(flash_ck.flash_attn_func, *randn(3, *x.shape))[1](x)),
    "compiled": torch.compile(tangent(grad(total)), backend="aot_eager"),
}


@pytest.mark.parametrize("function", FORWARD_MODE.values(), ids=FORWARD_MODE)
def test_other_tangents_are_refused(function):
    with pytest.raises(RuntimeError, match="flash_ck has no forward-mode"):
        function(randn(1, 4, 2, 8))


def test_a_call_without_a_tangent_passes_within_forward_mode():
    x = randn(1, 4, 2, 8)
    found = tangent(lambda y: y * total(x) * flash_ck.flash_attn_with_kvcache(x, x, x))(x)[1]
    out = exact(q=x, k=x, v=x)[0]
    torch.testing.assert_close(found, x * out.sum() * out)


@pytest.mark.parametrize(
    "function",
    [
        grad(lambda x: grad(total)(x).sum()),
        jacrev(jacrev(total)),
        lambda x: vmap(grad(total))(x[None].requires_grad_()).sum().backward(),
    ],
    ids=["grad", "jacrev", "backward"],
)
def test_a_second_derivative_is_refused(function):
    with pytest.raises(NotImplementedError, match="flash_ck has no second derivative"):
        function(randn(1, 4, 2, 8))
