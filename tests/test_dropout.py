"""Dropout: one mask on every backend, drawn from torch's generator, the same in both passes."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flash_ck
from tests.support import layouts, reference
from tests.support.verify import verify


def revealing(backend):
    """Inputs whose output is the kept probabilities, so that it shows the mask."""
    q, k, _ = backend.qkv(1, 64, 64)
    v = torch.eye(64, dtype=q.dtype, device=q.device)[None, :, None].repeat(1, 1, 2, 1)
    return q, k, v.requires_grad_()


def assert_backward_used_the_mask(out, dv):
    """For `revealing` inputs and dout = v, dv is the output transposed."""
    assert 0.4 < (out == 0).float().mean() < 0.6
    assert torch.equal(dv == 0, out.transpose(1, 3) == 0)


@pytest.mark.parametrize(("p", "causal"), [(0.17, True), (0.5, False), (0.9, True)])
def test_forward_and_backward(backend, p, causal):
    verify(backend, *backend.qkv(2, 150, 270, 4, 2), dropout_p=p, causal=causal)


def test_largest_head_dim_in_fp16(backend):
    verify(backend, *backend.qkv(2, 128, 128, d=256, dtype=torch.float16), dropout_p=0.2)


@pytest.mark.core
def test_bytes_of_a_dense_call(backend):
    """Every live score has its byte, also in tiles that the band skips. All 128 bits of the state count."""
    q, k, v = backend.qkv(2, 270, 300, 2, 1)
    used_q, used_k = backend.index([270, 20]), backend.index([300, 131])
    flash_ck.flash_attn_func(
        q, k, v, 0.3, window_size=(9, 0), seqused_q=used_q, seqused_k=used_k, return_attn_probs=True
    )
    state = backend.index([-0x123456789ABCDEF, -0x7EDCBA9876543210], torch.int64)
    *_, drawn = flash_ck.ops.attention.forward(backend.calls[-1]._replace(rng_state=state), False, True, False)
    live = reference.band(q, k, seqused_q=used_q, seqused_k=used_k).visible[:, None]
    assert torch.equal(drawn, reference.random_bytes(state, 2, 2, 270, 300) * live)


def test_bytes_of_a_varlen_call(backend):
    q, k, v = backend.qkv(3, 140, 150)
    used_q, used_k = backend.index([37, 0, 140]), backend.index([150, 3, 41])
    tensors = (layouts.pack(q, used_q), layouts.pack(k, used_k), layouts.pack(v, used_k))
    lengths = (layouts.cumulative(used_q), layouts.cumulative(used_k), 140, 150)
    *_, drawn = flash_ck.flash_attn_varlen_func(*tensors, *lengths, 0.3, causal=True, return_attn_probs=True)
    live = reference.band(q, k, seqused_q=used_q, seqused_k=used_k).visible[:, None]
    expected = reference.random_bytes(backend.calls[-1].rng_state, 3, 2, 140, 150) * live
    assert drawn.dtype == torch.uint8
    assert torch.equal(drawn, layouts.pack(expected.transpose(1, 2), used_q, 0).transpose(0, 1))


def test_follows_the_generator(backend):
    qkv = backend.qkv(1, 64, 64)
    runs = []
    for _ in range(2):
        torch.manual_seed(7)
        runs.append([flash_ck.flash_attn_func(*qkv, 0.5) for _ in range(2)])
    assert all(map(torch.equal, *runs))
    assert not torch.equal(*runs[0])


def test_no_dropout_draws_nothing(backend):
    qkv = backend.qkv(1, 8, 8)
    state = torch.cuda.get_rng_state if backend.is_gpu else torch.get_rng_state
    before = state()
    flash_ck.flash_attn_func(*qkv, 0)
    assert torch.equal(state(), before)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_replays_the_mask(backend, use_reentrant):
    q, k, v = revealing(backend)
    out = checkpoint(flash_ck.flash_attn_func, q, k, v, 0.5, use_reentrant=use_reentrant)
    out.backward(v.detach())
    assert_backward_used_the_mask(out, v.grad)


@pytest.mark.parametrize(("compiler", "budget"), [("inductor", 0.0), ("aot_eager", 0.5), ("aot_eager", 1.0)])
def test_compiled_recomputation_keeps_the_mask(backend, compiler, budget):
    def twice(q, k, v, other_v):
        return flash_ck.flash_attn_func(q, k, v, 0.5).clone(), flash_ck.flash_attn_func(q, k, other_v, 0.5).clone()

    torch.compiler.reset()
    q, k, v = revealing(backend)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        out, other = torch.compile(twice, fullgraph=True, backend=compiler)(q, k, v, v.detach())
        out.backward(v.detach())
    assert_backward_used_the_mask(out, v.grad)
    assert not torch.equal(out == 0, other == 0)


@pytest.mark.gpu
def test_seed_travels_in_stream_order(backend):
    q, k, v = revealing(backend)
    ballast, stream = backend.randn(8192, 8192), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):  # the first round compiles, which would let the stream drain
            ballast @ ballast @ ballast
            out = flash_ck.flash_attn_func(q, k, v, 0.5)
            (dv,) = torch.autograd.grad(out, v, v.detach())
    stream.synchronize()
    assert_backward_used_the_mask(out, dv)


@pytest.mark.gpu
def test_each_graph_replay_draws_a_new_mask(backend):
    q, k, v = revealing(backend)

    def step():
        leaf = v.detach().requires_grad_()
        out = flash_ck.flash_attn_func(q, k, leaf, 0.5)
        return out.detach(), *torch.autograd.grad(out, leaf, v.detach())

    graph, (out, dv) = backend.capture(step)
    masks = []
    for _ in range(2):
        graph.replay()
        assert_backward_used_the_mask(out, dv)
        masks.append(out == 0)
    assert not torch.equal(*masks)


@pytest.mark.gpu
def test_counter_does_not_wrap_at_2_to_the_32_scores(backend):
    q, k, v = (x.expand(-1, -1, 2, -1).contiguous() for x in backend.qkv(1, 65536, 65536, heads=1))
    out = flash_ck.flash_attn_func(q, k, v.requires_grad_(), 0.5)
    assert (out[:, :, 0] != out[:, :, 1]).float().mean() > 0.9
    # out is linear in v, so <out, dout> = <v, dv> for each head when both passes use one mask.
    (dv,) = torch.autograd.grad(out, v, out.detach())
    forward, backward = ((a.double() * b.double()).sum((0, 1, 3)) for a, b in ((out, out), (v, dv)))
    torch.testing.assert_close(backward, forward, rtol=torch.finfo(q.dtype).eps, atol=0)
