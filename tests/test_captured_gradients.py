"""The gradients of the tensors that a `score_mod` captures."""

import pytest
import torch

import flash_ck
from tests.support import layouts, reference, tolerance
from tests.support.verify import verify


def temperature(t):
    return lambda score, b, h, i, j: score * t[0][h] + t[1]


def distances(t):
    return lambda score, b, h, i, j: score + t[0][h, (j - i).clamp(-40, 40)]


def twice(t):
    """One tensor is read at two places, and in a branch."""
    return lambda score, b, h, i, j: torch.where(i > j, score * t[0][b, i].sigmoid(), score - t[0][b, j] ** 2)


MODS = {temperature: [(4,), ()], distances: [(4, 81)], twice: [(2, 300)]}


def gradients(attend, make_mod, leaves, dout):
    q, k, v, *tables = leaves = [x.detach().requires_grad_() for x in leaves]
    return torch.autograd.grad(attend(q, k, v, score_mod=make_mod(tables))[0], leaves, dout)


def check(backend, make_mod, queries, keys, attend=layouts.dense, table_dtype=torch.float32, **options):
    q, k, v = (x + 0.25 for x in backend.qkv(2, queries, keys, 4, 2))
    tables = [(0.5 + backend.rand(1, *shape)[0]).to(table_dtype) for shape in MODS[make_mod]]
    leaves, dout = [q, k, v, *tables], backend.randn(*q.shape)
    if "seqused_q" in options:
        dout *= layouts.live_tokens(q, options["seqused_q"])[..., None, None]
    found = gradients(lambda *x, **mod: attend(*x, **mod, **options), make_mod, leaves, dout)
    exact, plain = (
        gradients(
            lambda *x, dtype=dtype, **mod: reference.attention(*x, dtype, **mod, **options), make_mod, given, dout
        )
        for dtype, given in ((torch.float64, [x.double() for x in leaves]), (q.dtype, leaves))
    )

    # A table's terms are the scores' gradients, each times its slope. These slopes are the sums of their squares.
    doubles = [x.double().requires_grad_() for x in tables]
    result = reference.attention(q, k, v, torch.float64, score_mod=make_mod(doubles), **options)
    terms = tolerance.gradient_terms(result, dout, None, 2, result.scores)
    by_score = terms["bias"].detach() * (1 + result.scores.detach().abs().nan_to_num(0, 0, 0))
    spreads = torch.autograd.grad(result.scores, doubles, by_score.square(), retain_graph=True)
    for name, actual, truth, yardstick, spread in zip(
        ["q", "k", "v", *("table" for _ in tables)],
        found,
        exact,
        plain,
        [terms["q"], terms["k"], terms["v"], *(x.abs().sqrt() for x in spreads)],
        strict=True,
    ):
        least = tolerance.floor(truth, spread.detach(), q.dtype, actual.dtype)
        tolerance.assert_within(f"d{name}", actual, truth, yardstick, tolerance.GRADIENT_FACTOR, least)


@pytest.mark.cdna
@pytest.mark.parametrize("make_mod", MODS)
def test_against_the_reference(backend, make_mod):
    check(backend, make_mod, 140, 200, causal=True)


@pytest.mark.core
def test_a_sequence_that_is_longer_than_its_hint_adds_once(backend):
    def attend(*tensors, **options):
        return layouts.varlen(*tensors, max_seqlens=(16, 16), **options)

    lengths = {"seqused_q": backend.index([40, 9]), "seqused_k": backend.index([50, 16])}
    check(backend, distances, 40, 50, attend, torch.bfloat16, **lengths)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_a_gradient_has_its_tensors_dtype(backend, dtype):
    check(backend, temperature, 20, 30, table_dtype=dtype)


def test_beside_a_sink_that_learns_in_fp16(backend):
    """The sink's gradient attends once more, by the program that asks for the others."""
    q, k, v = backend.qkv(1, 20, 30, 4, dtype=torch.float16)
    tables = [(backend.rand(1, *shape)[0] + 0.5).requires_grad_() for shape in MODS[temperature]]
    verify(backend, q, k, v + 1, score_mod=temperature(tables), learnable_sink=backend.rand(4))


def test_under_a_mask_that_skips_tiles(backend):
    check(backend, distances, 280, 280, mask_mod=lambda b, h, i, j: i // 100 == j // 100, softcap=5.0)


@pytest.mark.parametrize("compiled", [False, True])
def test_only_those_that_need_one_get_one(use_backend, compiled):
    q, k, v = use_backend("torch").qkv(1, 9, 12, dtype=torch.float64)
    weight, fixed, limit = (torch.rand(*shape, dtype=torch.float64) for shape in ((21, 2), (2,), (9,)))

    def loss(attend, weight, limit):
        table = weight.T * 2

        def score_mod(score, b, h, i, j):
            return score * fixed[h] + table[h, i - j]

        return attend(q, k, v, score_mod=score_mod, mask_mod=lambda b, h, i, j: j <= 12 * limit[i])[0].square().sum()

    def exact(*tensors, **options):
        return reference.attention(*tensors, torch.float64, **options)

    leaves = (weight.requires_grad_(), limit.requires_grad_())
    ours = torch.compile(loss, fullgraph=True) if compiled else loss
    dweight, dlimit = torch.autograd.grad(ours(layouts.dense, *leaves), leaves)
    torch.testing.assert_close(dweight, torch.autograd.grad(loss(exact, *leaves), weight)[0])
    assert not dlimit.any()


def test_refusals():
    x, scale = torch.randn(1, 4, 2, 8), torch.ones(2, requires_grad=True)

    def loss(scale, **options):
        return flash_ck.flash_attn_func(x, x, x, score_mod=lambda score, b, h, i, j: score * scale[h], **options).sum()

    with pytest.raises(ValueError, match="deterministic must be False"):
        loss(scale, deterministic=True).backward()
    with pytest.raises(ValueError, match=r"under torch\.func"):
        torch.func.grad(loss)(scale)
    with pytest.raises(NotImplementedError, match="flash_ck"):
        torch.autograd.grad(loss(scale), scale, create_graph=True)[0].sum().backward()
