"""The distribution named flash_attn, called as its clients call it."""

import importlib
import importlib.metadata
import inspect

import pytest
import torch

import flash_ck
from tests.support import layouts
from tests.support.verify import verify, verify_result


def test_it_looks_like_flash_attn_to_clients(flash_attn, compat_site):
    found = next(iter(importlib.metadata.distributions(name="flash_attn", path=[str(compat_site)])))
    assert found.version == flash_attn.__version__ == "2.8.3"
    assert found.read_text("top_level.txt").split() == ["flash_attn", "flash_attn_2_cuda"]
    assert flash_attn.flash_attn_func is flash_ck.flash_attn_func
    assert importlib.import_module("flash_attn.bert_padding").unpad_input is flash_ck.bert_padding.unpad_input
    assert importlib.import_module("flash_attn.layers.rotary").RotaryEmbedding is flash_ck.layers.rotary.RotaryEmbedding


def test_the_names_that_trainers_import(flash_attn):
    from flash_attn.bert_padding import index_first_axis, rearrange, unpad_input
    from flash_attn.flash_attn_interface import flash_attn_gpu
    from flash_attn.layers.rotary import RotaryEmbedding

    tokens, mask = torch.arange(6).view(2, 3, 1), torch.tensor([[0, 1, 1], [1, 0, 0]])
    indices = unpad_input(tokens, mask)[1]
    assert index_first_axis(rearrange(tokens, "b s ... -> (b s) ..."), indices).tolist() == [[1], [2], [3]]
    assert flash_attn_gpu is importlib.import_module("flash_attn_2_cuda")
    assert torch.equal(RotaryEmbedding(8, pos_idx_in_fp32=True).inv_freq, RotaryEmbedding(8).inv_freq)
    with pytest.raises(ValueError, match="pos_idx_in_fp32"):
        RotaryEmbedding(8, pos_idx_in_fp32=False)


@pytest.mark.parametrize("module", ["losses.cross_entropy", "ops.triton.cross_entropy", "ops.triton.layer_norm"])
def test_fused_losses_and_norms_are_absent_so_that_clients_use_their_own(flash_attn, module):
    with pytest.raises(ImportError):
        importlib.import_module(f"flash_attn.{module}")


def test_the_private_signatures(flash_attn):
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    options = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
    gradients, cache = "dout q k v out softmax_lse dq dk dv", "block_table leftpad_k seqused_k"
    for name, parameters in {
        "forward": f"q k v {options} return_softmax",
        "varlen_forward": f"q k v {lengths} {options} return_softmax {cache} zero_tensors num_splits",
        "backward": f"{gradients} {options} deterministic rng_state",
        "varlen_backward": f"{gradients} {lengths} {options} deterministic rng_state zero_tensors",
    }.items():
        for prefix in ("", "_wrapped"):
            function = getattr(flash_attn.flash_attn_interface, f"{prefix}_flash_attn_{name}")
            assert inspect.isfunction(function) and inspect.getfullargspec(function).args == parameters.split()


def client_of(interface):
    class Attend(torch.autograd.Function):
        """A client's own Function over the private passes, with its gradients in views of one buffer."""

        @staticmethod
        def forward(ctx, q, k, v, dropout_p):
            out, lse, _, rng_state = interface._flash_attn_forward(
                q, k, v, dropout_p, 0.125, True, -1, -1, 0.0, None, False
            )
            ctx.save_for_backward(q, k, v, out, lse, rng_state)
            ctx.dropout_p = dropout_p
            return out, lse

        @staticmethod
        def backward(ctx, dout, _):
            *saved, rng_state = ctx.saved_tensors
            buffer = torch.stack(saved[:3], 2)
            gradients = (buffer[:, :, 0], buffer[:, :, 1], buffer[:, :, 2])
            options = (ctx.dropout_p, 0.125, True, -1, -1, 0.0, None, False, rng_state)
            interface._flash_attn_backward(dout, *saved, *gradients, *options)
            return *gradients, None

    return lambda q, k, v, dropout_p, causal: Attend.apply(q, k, v, dropout_p)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_private_passes_train(backend, flash_attn, compiled):
    attend = client_of(flash_attn.flash_attn_interface)
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    verify(backend, *backend.qkv(2, 70, 70), attend, dropout_p=0.2, causal=True)


def test_the_extension_modules_entry_points(backend, flash_attn):
    extension = importlib.import_module("flash_attn_2_cuda")
    q, k, v = (x.requires_grad_() for x in backend.qkv(1, 40, 40))
    out, lse = flash_ck.flash_attn_func(q, k, v, causal=True, deterministic=True, return_lse=True)
    dout = torch.randn_like(out)
    gradients = torch.autograd.grad(out, (q, k, v), dout)
    band, ends = (True, -1, -1, 0.0), backend.index([0, 40])

    into = torch.empty_like(out)
    assert extension.fwd(q, k, v, into, None, 0, None, *band, False, None)[0] is into and torch.equal(into, out)
    *found, delta = extension.bwd(dout, q, k, v, out, lse, None, None, None, None, 0, None, *band, True, None, None)
    assert all(map(torch.equal, found, gradients))
    torch.testing.assert_close(delta, (dout.float() * out).sum(-1).mT, atol=1e-4, rtol=1e-4)

    varlen = (None, 40, 40, 0, None, False, *band)
    found = extension.varlen_fwd(q[0], k[0], v[0], None, ends, ends, None, None, None, *varlen, False, None)
    assert torch.equal(found[0], out[0]) and not found[0].requires_grad
    tensors = (x[0] for x in (dout, q, k, v, out, lse))
    found = extension.varlen_bwd(*tensors, None, None, None, ends, ends, *varlen, True, None, None)
    assert all(torch.equal(a, b[0]) for a, b in zip(found, gradients, strict=False))
    assert torch.equal(extension.fwd_kvcache(q, k, v, *[None] * 10, None, *band, True, 1)[0], out)


def test_a_bad_out_is_refused_before_the_cache_is_written(backend, flash_attn):
    q, k, v = backend.qkv(1, 1, 8)
    before, rest = k.clone(), (None, True, -1, -1, 0.0, True, 1)
    with pytest.raises(ValueError, match=r"^out must have shape"):
        importlib.import_module("flash_attn_2_cuda").fwd_kvcache(
            q, k, v, q, q, backend.index([3]), *[None] * 6, q[..., :32], *rest
        )
    assert torch.equal(k, before)


@pytest.mark.parametrize("paged", [False, True])
def test_left_padding_of_packed_keys(backend, flash_attn, paged):
    q, k, v = backend.qkv(2, 20, 40)
    lengths = (backend.index([0, 20, 40]), backend.index([0, 40, 80]), 20, 40)
    options = {"leftpad_k": backend.index([5, 5]), "seqused_k": backend.index([30, 38])}
    tokens = [x.flatten(0, 1) for x in (q, k, v)]
    if paged:
        *tokens[1:], options["block_table"] = layouts.paginate(k, v, options["seqused_k"], 16)
    out, lse, _, _ = flash_attn.flash_attn_interface._flash_attn_varlen_forward(
        *tokens, *lengths, 0, None, True, **options
    )
    results = (out.view_as(q), lse.unflatten(1, (2, 20)).transpose(0, 1))
    verify_result(backend, *results, q, k[:, 5:], v[:, 5:], causal=True, seqused_k=backend.index([25, 33]))


def test_the_backward_pass_refuses_what_it_cannot_honour(flash_attn):
    q = torch.randn(1, 4, 2, 8)
    out, lse = layouts.dense(q, q, q)

    def backward(lse=lse, dq=None, dropout_p=0.0):
        options = (dropout_p, None, False, -1, -1, 0.0, None, False)
        flash_attn.flash_attn_interface._flash_attn_backward(q, q, q, q, out, lse, dq, None, None, *options)

    for name, value in {
        "softmax_lse": {"lse": lse.mT},
        "dq": {"dq": q[:, :2]},
        "rng_state": {"dropout_p": 0.1},
    }.items():
        with pytest.raises(ValueError, match=name):
            backward(**value)


def test_apply_rotary_can_turn_back(flash_attn):
    apply_rotary = importlib.import_module("flash_attn.ops.triton.rotary").apply_rotary
    x, angles = torch.randn(2, 5, 2, 8), torch.randn(7, 4)
    turned = apply_rotary(x, angles.cos(), angles.sin(), 2)
    assert torch.equal(turned, flash_ck.layers.rotary.apply_rotary_emb(x, angles.cos(), angles.sin(), seqlen_offsets=2))
    torch.testing.assert_close(apply_rotary(turned, angles.cos(), angles.sin(), 2, conjugate=True), x)
