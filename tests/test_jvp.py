"""Forward mode: the kernels' tangents, and the routes by which PyTorch asks for them."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jvp, vmap

import flash_ck
from flash_ck.integrations.sdpa import scaled_dot_product_attention
from tests.support import layouts, reference
from tests.support.tangents import verify_jvp


def qkv(backend, *shape, **more):
    return [x + 0.5 for x in backend.qkv(*shape, **more)]


@pytest.mark.core
def test_packed_sequences(backend):
    lengths = {"seqused_q": backend.index([150, 0, 33, 9]), "seqused_k": backend.index([290, 5, 20, 0])}
    verify_jvp(backend, *qkv(backend, 4, 150, 290, 2, 1), layouts.varlen, causal=True, **lengths)


def test_the_output_takes_a_backward_pass(backend):
    verify_jvp(backend, *qkv(backend, 2, 70, 150), train=("q", "k", "v"), through_lse=True, window_size=(40, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_every_term_of_a_score(backend, dtype):
    options = {
        "softcap": 6.0,
        "alibi_slopes": backend.rand(4) / 8,
        "bias": backend.randn(1, 4, 50, 90, dtype=dtype),
        "attn_mask": backend.rand(2, 1, 50, 90) < 0.8,
        "learnable_sink": backend.randn(4, dtype=dtype) + 3,
        "score_mod": lambda score, b, h, i, j: score * (1 + j % 2),
    }
    verify_jvp(backend, *qkv(backend, 2, 50, 90, 4, 2, d=68, dv=96, dtype=dtype), dropout_p=0.2, **options)


@pytest.mark.parametrize(("carry", "d"), [("q", 256), ("k", 32), ("v", 128)])
def test_one_tangent_alone_under_a_list_of_tiles(backend, carry, d):
    mask = (backend.rand(1, 1, 140, 200) < 0.7).tril(20)
    verify_jvp(backend, *qkv(backend, 1, 140, 200, 1, d=d), carry=carry, attn_mask=mask, num_splits=1)


def test_large_tangents_do_not_overflow_fp16(backend):
    """The first keys, which are taken last, have 200 times the weight of the others, and a tangent of 2000."""
    q, k, v = (torch.zeros_like(x) for x in backend.qkv(1, 8, 256, 1, dtype=torch.float16))
    q[..., 0], k[:, :16, :, 0], v[:, :16] = 1, 5.3, 1
    dk = k / 5.3 * 2000
    tangents = [
        jvp(lambda k, attend=attend: attend(q, k, v, softmax_scale=1.0)[0], (k,), (dk,))[1]
        for attend in (layouts.dense, functools.partial(reference.attention, dtype=torch.float64))
    ]
    torch.testing.assert_close(tangents[0].double(), tangents[1], rtol=0.02, atol=0)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)], ids=str)
def test_empty_calls(backend, shape):
    inputs = tuple(backend.qkv(*shape))
    out, tangent = jvp(flash_ck.flash_attn_func, inputs, inputs)
    assert out.shape == tangent.shape == inputs[0].shape and not out.any() and not tangent.any()


# The routes, on the CPU.


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64) + 0.5


def ours(x, **options):
    return flash_ck.flash_attn_func(x, x.sin(), x.cos(), causal=True, **options)


def exact(x, **options):
    return reference.attention(x, x.sin(), x.cos(), torch.float64, causal=True, **options).out


def by_duals(function, x, tangent):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))))


def by_jvp(function, x, tangent):
    return jvp(function, (x,), (tangent,))


def mean_flow(attend, x):
    out, tangent = by_jvp(attend, x, x.detach().flip(1))
    return (out - tangent.detach()).square().sum()


ROUTES = {
    "forward_ad": lambda attend, x: by_duals(attend, x, x.flip(1)),
    "over vmap": lambda attend, x: by_jvp(vmap(attend), x[:, None], x.flip(1)[:, None]),
    "over vmap, shared keys": lambda attend, x: by_jvp(vmap(lambda y: attend(x, bias=y[..., :1, 0])), x, x.flip(1)),
    "under vmap": lambda attend, x: vmap(functools.partial(by_jvp, attend))(x[:, None], x.flip(1)[:, None]),
    "jacfwd": lambda attend, x: jacfwd(attend)(x),
    "jacfwd of a bias": lambda attend, x: jacfwd(lambda bias: attend(x, bias=bias))(x[0, :, :, 0].T[:, None]),
    "jacfwd of a sink": lambda attend, x: jacfwd(lambda sink: attend(x, learnable_sink=sink))(x[0, 0, :, 0]),
    "chunks": lambda attend, x: by_jvp(functools.partial(attend, attention_chunk=2), x, x.flip(1)),
    "under grad": lambda attend, x: grad(mean_flow, 1)(attend, x),
    "each sample's gradient": lambda attend, x: vmap(grad(mean_flow, 1), (None, 0))(attend, x[:, None]),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_one_pass_serves(use_backend, route):
    backend, x = use_backend("torch"), randn(2, 5, 3, 4)
    torch.testing.assert_close(route(ours, x), route(exact, x))
    assert len(backend.calls) == 1


def test_packed_inputs_and_sdpa():
    def expected(qkv):
        return reference.attention(*qkv.unbind(2), torch.float64).out

    def by_sdpa(qkv):
        return scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2)

    qkv, tangent = randn(2, 2, 5, 3, 2, 4)
    for function in (flash_ck.flash_attn_qkvpacked_func, by_sdpa):
        torch.testing.assert_close(by_jvp(function, qkv, tangent), by_jvp(expected, qkv, tangent))


@pytest.mark.parametrize(("by", "compiler"), [(by_jvp, "inductor"), (by_duals, "aot_eager")])
def test_compiled_training_with_sizes_that_vary(by, compiler):
    def step(attend, x, weight):
        return by(lambda x: attend(x * weight), x, x.flip(1))

    def results(function, x, weight):
        out, tangent = function(x, weight)
        return out, tangent, torch.autograd.grad((out - tangent.detach()).square().sum(), weight)

    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: step(ours, *inputs), fullgraph=True, dynamic=True, backend=compiler)
    weight = randn(4).requires_grad_()
    for batch, length in ((2, 5), (6, 9)):
        x = randn(batch, length, 3, 4)
        torch.testing.assert_close(results(compiled, x, weight), results(functools.partial(step, exact), x, weight))
    with pytest.raises(RuntimeError, match="flash_ck has no second derivative"):
        compiled(x, weight)[1].sum().backward()


@pytest.mark.parametrize("by", [by_jvp, by_duals])
def test_a_gradient_through_the_tangent_is_refused(by):
    x, tangent = randn(2, 1, 5, 3, 4)
    for inputs in ((x.clone().requires_grad_(), tangent), (x, tangent.clone().requires_grad_())):
        with pytest.raises(NotImplementedError, match=r"flash_ck has no second derivative.*detach"):
            by(ours, *inputs)[1].sum().backward()


def test_gradients_within_a_dual_level_have_no_tangent_of_zero():
    x = randn(1, 5, 3, 4).requires_grad_()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.detach())
        found = forward_ad.unpack_dual(torch.autograd.grad(flash_ck.flash_attn_func(dual, x, x).sum(), dual)[0])
    expected = grad(lambda q: reference.attention(q, x, x, torch.float64).out.sum())(x)
    torch.testing.assert_close(found.primal, expected)
    assert found.tangent.isnan().all()


@pytest.mark.parametrize(
    ("limit", "function"),
    [
        ("above 256", lambda x: ours(x.repeat(1, 1, 1, 65))),
        ("k_descale", lambda x: ours(x, k_descale=2.0)),
        ("qv", lambda x: ours(x, qv=x.detach())),
        ("return_attn_probs", lambda x: ours(x, dropout_p=0.5, return_attn_probs=True)),
        ("only the first", lambda x: ours(x, alibi_slopes=x[0, 0, :, 0].float())),
        ("only the first", lambda x: by_jvp(ours, x, x)),
    ],
)
def test_what_has_no_tangent_is_refused(limit, function):
    with pytest.raises(NotImplementedError, match=f"flash_ck has no forward-mode.*{limit}"):
        by_jvp(function, *randn(2, 1, 5, 3, 4))


@pytest.mark.parametrize("trained", [False, True])
def test_an_exported_program_refuses_tangents_and_runs_beside_them(trained):
    class Attend(torch.nn.Module):
        def forward(self, x):
            return flash_ck.flash_attn_func(x, x, x)

    x = torch.randn(1, 5, 2, 8, requires_grad=trained)
    program, fixed = torch.export.export(Attend(), (x,)).module(), x.detach()
    with pytest.raises(NotImplementedError, match="flash_ck has no forward-mode"):
        torch.func.jvp(program, (x,), (fixed,))
    with forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match="flash_ck has no forward-mode"):
            program(forward_ad.make_dual(x, fixed))
        assert torch.equal(program(fixed), Attend()(fixed))
