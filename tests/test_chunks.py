"""`attention_chunk`: a query sees only the keys of its own chunk."""

import pytest
import torch

import flash_ck
from tests.support import layouts
from tests.support.verify import verify

CHUNK = 24


@pytest.mark.parametrize(("queries", "keys"), [(70, 100), (100, 70), (70, 70)])
def test_both_passes(backend, queries, keys):
    verify(backend, *backend.qkv(2, queries, keys), attention_chunk=CHUNK)


def test_long_sequences_skip_tiles(backend):
    used = {"seqused_q": backend.index([400, 130]), "seqused_k": backend.index([400, 333])}
    with backend.record() as launched:
        verify(backend, *backend.qkv(2, 400, 400, 1), layouts.varlen, causal=True, attention_chunk=200, **used)
    assert all(solution.problem._listed for solution in launched)


@pytest.mark.parametrize("diagonal", ["top_left", -7, 30])
@pytest.mark.parametrize("band", [{"causal": True}, {"window_size": (9, 40)}], ids=str)
def test_it_follows_the_diagonal_and_keeps_the_band(use_backend, band, diagonal):
    cpu = use_backend("torch")
    verify(cpu, *cpu.qkv(2, 50, 60), attention_chunk=CHUNK, diagonal=diagonal, **band)


@pytest.mark.parametrize("layout", [layouts.cached, layouts.paged, layouts.ragged, layouts.unified])
def test_each_sequence_has_its_own_offset(use_backend, layout):
    cpu = use_backend("torch")
    used = {"seqused_q": cpu.index([30, 0, 1]), "seqused_k": cpu.index([41, 7, 64], torch.int64)}
    verify(cpu, *cpu.qkv(3, 30, 64, 4, 2), layout, train=(), causal=True, attention_chunk=CHUNK, **used)


def test_it_combines_with_a_users_functions(backend):
    q, k, v = backend.qkv(2, 70, 100)
    shown, learned = backend.rand(100) < 0.7, backend.randn(100, dtype=torch.float32).requires_grad_()
    mods = {"score_mod": lambda s, b, h, i, j: s + learned[j], "mask_mod": lambda b, h, i, j: shown[j]}
    results = verify(backend, q, k, v, attention_chunk=CHUNK, dout=q, **mods)

    bias = learned.detach().requires_grad_()
    i, j = torch.arange(30, 100, device=q.device)[:, None], torch.arange(100, device=q.device)
    flash_ck.flash_attn_func(q, k, v, bias=bias, attn_mask=shown & (i // CHUNK == j // CHUNK)).backward(q)
    out = flash_ck.flash_attn_func(q, k, v, attention_chunk=CHUNK, **mods)
    assert torch.equal(out, results["out"])
    torch.testing.assert_close(torch.autograd.grad(out, learned, q)[0], bias.grad, atol=0.1, rtol=0.02)


@pytest.mark.parametrize("transform", ["vmap", "compile"])
def test_under_transforms(transform):
    def loss(qkv, used):
        return flash_ck.flash_attn_func(*qkv, seqused_k=used, attention_chunk=4).square().sum()

    qkv, used, gradient = torch.randn(2, 3, 2, 9, 2, 8), torch.tensor([[9, 6], [3, 8]]), torch.func.grad(loss)
    expected = torch.stack(
        [torch.autograd.grad(loss(x.requires_grad_(), n), x)[0] for x, n in zip(qkv, used, strict=True)]
    )
    mapped = torch.vmap(gradient)
    if transform == "compile":
        mapped = torch.compile(mapped, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(mapped(qkv, used), expected)


def test_refusals():
    x, tables = torch.zeros(1, 2, 1, 8), torch.zeros(8, 2).unbind()
    with pytest.raises(ValueError, match="attention_chunk must"):
        flash_ck.flash_attn_func(x, x, x, attention_chunk=-1)
    with pytest.raises(ValueError, match="with attention_chunk"):
        flash_ck.flash_attn_func(
            x, x, x, attention_chunk=1, score_mod=lambda s, b, h, i, j: s + sum(t[j] for t in tables)
        )
