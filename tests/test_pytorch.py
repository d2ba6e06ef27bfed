"""The ops as PyTorch sees them: their declarations, tracing, autocast and transforms."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import flash_ck
from flash_ck.backends import select
from tests.support import layouts
from tests.support.verify import same_bits, verify


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "flash_ck":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def train_dense(backend):
    q, k, v = backend.qkv(2, 33, 20)
    v = v.transpose(1, 2).contiguous().transpose(1, 2)
    options = {"bias": backend.randn(33, 20).requires_grad_(), "learnable_sink": backend.rand(2).requires_grad_()}
    qkv = (x.requires_grad_() for x in (q, k, v))
    flash_ck.flash_attn_func(*qkv, causal=True, deterministic=True, **options).sum().backward()


def train_varlen(backend):
    qkv, cu_seqlens = backend.randn(20, 3, 2, 64).requires_grad_(), backend.index([0, 3, 20])
    options = {"causal": True, "deterministic": True, "return_attn_probs": True}
    flash_ck.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, 17, 0.3, **options)[0].sum().backward()


def train_with_mods(backend):
    q, table = backend.randn(1, 20, 2, 64).requires_grad_(), backend.rand(20)
    flash_ck.flash_attn_func(q, q, q, deterministic=True, score_mod=lambda s, b, h, i, j: s * table[j]).sum().backward()


def decode(backend):
    q, k, v = backend.qkv(2, 1, 16)
    tables = backend.randn(2, 16, 16)
    flash_ck.flash_attn_with_kvcache(q, k, v, -q, q + 1, *tables, backend.index([3, 9]), causal=True)


def serve(backend):
    q, k, v = backend.qkv(2, 1, 16)
    lengths = (backend.index([0, 1, 2]), 1, backend.index([3, 9]), 9)
    flash_ck.unified_attention(q[:, 0], k, v, -q[:, 0], *lengths, None, True, None, backend.index([[1], [0]]))


def merge(backend):
    flash_ck.flash_attn_combine(
        backend.rand(2, 1, 3, 2, 64).requires_grad_(), backend.rand(2, 1, 2, 3).requires_grad_()
    )


@pytest.mark.parametrize(
    ("use", "ops"),
    [
        (train_dense, ["forward", "backward", "sink_gradient"]),
        (train_varlen, ["forward", "backward"]),
        (train_with_mods, ["forward", "backward"]),
        (decode, ["append_forward"]),
        (serve, ["forward_into"]),
        (merge, ["combine"]),
    ],
    ids=["dense", "varlen", "mods", "cache", "unified", "combine"],
)
def test_a_mode_sees_each_op_and_each_passes_opcheck(backend, use, ops):
    with Recorder() as recorder:
        use(backend)
    assert [op.name() for op, _ in recorder.calls] == [f"flash_ck::{name}" for name in ops]
    for op, args in recorder.calls:
        trains = op.name() not in ("flash_ck::backward", "flash_ck::sink_gradient")
        args = [x.detach().requires_grad_(trains and x.requires_grad) if torch.is_tensor(x) else x for x in args]
        torch.library.opcheck(op, args)


def test_a_plain_call_skips_the_dispatcher(backend):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for use in (train_dense, decode, serve):
            use(backend)
    assert backend.calls and not [event.name for event in profile.events() if event.name.startswith("flash_ck::")]


def with_bias_and_sink(backend, dtype=torch.bfloat16, **options):
    leaves = trainable(*backend.qkv(2, 70, 300, 8, 1, dtype=dtype), backend.randn(70, 300), backend.rand(8))
    options |= {"bias": leaves[3], "learnable_sink": leaves[4], "causal": True, "return_lse": True}
    return flash_ck.flash_attn_func(*leaves[:3], **options), leaves


def with_packed_sequences(backend):
    leaves, cu_seqlens = trainable(backend.randn(400, 3, 2, 64)), backend.index([0, 100, 400])
    return [flash_ck.flash_attn_varlen_qkvpacked_func(*leaves, cu_seqlens, 300, deterministic=True)], leaves


def with_captured_tensors(backend):
    leaves = q, k, v, gains, offsets = trainable(*backend.qkv(1, 20, 30), backend.rand(2), backend.randn(30))
    return [flash_ck.flash_attn_func(q, k, v, score_mod=lambda s, b, h, i, j: s * gains[h] + offsets[j])], leaves


def trainable(*tensors):
    return [x.requires_grad_() for x in tensors]


@pytest.mark.parametrize(
    "attend",
    [
        with_bias_and_sink,
        partial(with_bias_and_sink, dtype=torch.float16, deterministic=True),
        with_packed_sequences,
        with_captured_tensors,
    ],
    ids=["bias and sink", "the same, deterministic in fp16", "deterministic varlen", "captured"],
)
def test_the_backward_pass_leaves_pytorch_no_work(backend, monkeypatch, attend):
    if not backend.has_kernels:
        pytest.skip("about the kernels")
    monkeypatch.setattr(flash_ck.backends, "select", select)  # the test's own fills its outputs
    results, leaves = attend(backend)
    received = [torch.randn_like(x) for x in results]
    torch.autograd.grad(results, leaves, received, retain_graph=True)  # it compiles the kernels
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(results, leaves, received)
    ops = {event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")}
    assert ops and all("empty" in name for name in ops - {"squeeze", "as_strided", "select", "unbind"}), ops


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_compiled_training_under_inductor(backend, dtype):
    q, k, v = backend.qkv(2, 129, 129, 4, dtype=dtype)
    v = v.transpose(1, 2).contiguous().transpose(1, 2)
    options = {"bias": backend.randn(129), "learnable_sink": backend.rand(4), "causal": True, "through_lse": True}
    verify(backend, q, k, v, torch.compile(layouts.dense, fullgraph=True), **options)


def test_dynamic_lengths_compile_once(backend):
    def attend(qkv, cu_seqlens, longest):
        return flash_ck.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, longest, causal=True, deterministic=True)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for ends in ([0, 5, 9, 12, 20], [0, 30, 31, 33, 40, 70]):
        arguments = (backend.randn(ends[-1], 3, 2, 64).requires_grad_(), backend.index(ends), ends[-1] - 1)
        with torch._dynamo.config.patch(error_on_recompile=True):
            outs = [function(*arguments) for function in (attend, compiled)]
        assert torch.equal(*outs)
        assert torch.equal(*(torch.autograd.grad(out.sum(), arguments[0])[0] for out in outs))


def test_tensor_max_seqlen_compiles(backend):
    def attend(q, cu_seqlens):
        longest = cu_seqlens.diff().max()
        return flash_ck.flash_attn_varlen_func(q, q, q, cu_seqlens, cu_seqlens, longest, longest, causal=True)

    arguments = (backend.randn(20, 2, 64), backend.index([0, 3, 20]))
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(*arguments), attend(*arguments))


@pytest.mark.skipif(torch.__version__ >= "2.11", reason="test_dropout.py compiles it as one graph")
def test_dropout_with_and_without_a_gradient_under_a_memory_budget(backend):
    """v is the identity, so the output shows which scores were kept, and dv which ones the backward pass kept."""

    def twice(q, v):
        return flash_ck.flash_attn_func(q, q, v, 0.5).clone(), flash_ck.flash_attn_func(q, q, v.detach(), 0.5).clone()

    q, v = 0 * backend.randn(1, 64, 1, 64), torch.eye(64, device=backend.device).bfloat16()[None, :, None]
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        with pytest.raises(torch._dynamo.exc.Unsupported, match=r"needs torch 2\.11"):
            torch.compile(twice, fullgraph=True, backend="aot_eager")(q, v.requires_grad_())
        torch.compiler.reset()
        out, other = torch.compile(twice, backend="aot_eager")(q, v)
        out.backward(v.detach())
    assert torch.equal(v.grad[0, :, 0].T != 0, out[0, :, 0] != 0) and not torch.equal(out == 0, other == 0)


def test_export_with_an_unbounded_length(backend):
    class Attend(torch.nn.Module):
        def forward(self, x):
            return flash_ck.flash_attn_func(x, x, x, causal=True)

    shapes = {"x": {1: torch.export.Dim("length")}}
    program = torch.export.export(Attend(), (backend.randn(2, 9, 2, 64),), dynamic_shapes=shapes)
    x = backend.randn(2, 70, 2, 64)
    assert torch.equal(program.module()(x), Attend()(x))


def test_a_program_that_fills_out_is_saved_and_loaded_in_grad_mode(backend, tmp_path):
    class Fill(torch.nn.Module):
        def forward(self, q, cache, cu_seqlens, lengths, table):
            out = torch.empty_like(q)
            flash_ck.unified_attention(q, cache, cache, out, cu_seqlens, 5, lengths, 20, 0.1, True, (-1, -1), table)
            return out

    indices = map(backend.index, ([0, 5], [20], [[1, 0]]))
    inputs = (backend.randn(5, 2, 64), backend.randn(2, 16, 2, 64), *indices)
    torch.export.save(torch.export.export(Fill(), inputs), tmp_path / "fill.pt2")
    assert torch.equal(torch.export.load(tmp_path / "fill.pt2").module()(*inputs), Fill()(*inputs))


@pytest.mark.gpu
def test_reduce_overhead_draws_a_new_mask_at_each_replay(monkeypatch):
    """v is the identity, so the output shows which scores were kept, and dv which ones the backward pass kept."""
    compiled = torch.compile(
        lambda q, v: flash_ck.flash_attn_func(q, q, v, 0.5), fullgraph=True, mode="reduce-overhead"
    )
    q = torch.zeros(1, 64, 1, 64, dtype=torch.bfloat16, device="cuda")
    identity = torch.eye(64, dtype=torch.bfloat16, device="cuda")[None, :, None]
    # The `backend` fixture would keep tensors of the graph's pool alive, which the compiler forbids.
    masks, launches, select = [], [], flash_ck.backends.select
    monkeypatch.setattr(flash_ck.backends, "select", lambda x: launches.append(None) or select(x))
    for _ in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        v = identity.clone().requires_grad_()
        out = compiled(q, v)
        masks.append(out.detach()[0, :, 0] != 0)
        out.backward(identity)
        assert torch.equal(v.grad[0, :, 0].T != 0, masks[-1]) and 0.4 < masks[-1].float().mean() < 0.6
        del out, v
    assert 0 < len(launches) < 12, "the later steps were not replays"
    assert not any(map(torch.equal, masks, masks[1:]))


@pytest.mark.parametrize(("policy", "passes"), [(CheckpointPolicy.MUST_SAVE, 1), (CheckpointPolicy.MUST_RECOMPUTE, 2)])
def test_selective_checkpointing(backend, policy, passes):
    def choose(context, op, *args, **kwargs):
        return policy if op is torch.ops.flash_ck.forward.default else CheckpointPolicy.PREFER_RECOMPUTE

    def layer(qkv):
        return flash_ck.flash_attn_qkvpacked_func(2 * qkv, 0.3, causal=True, deterministic=True).sin()

    def checkpointed(qkv):
        return checkpoint(
            layer, qkv, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(choose)
        )

    qkv, gradients = backend.randn(1, 20, 3, 2, 64).requires_grad_(), []
    for function in (layer, checkpointed):
        torch.manual_seed(1)
        gradients += torch.autograd.grad(function(qkv).sum(), qkv)
    assert torch.equal(*gradients) and len(backend.calls) == 1 + passes


def count_flops(step):
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def test_flops_are_counted_as_pytorch_counts_its_own():
    q, k = (torch.empty(2, n, 4, 64, dtype=torch.bfloat16, device="meta", requires_grad=True) for n in (5, 7))
    stock = torch.ops.aten._scaled_dot_product_flash_attention
    ours = count_flops(lambda: flash_ck.flash_attn_func(q, k, k, causal=True).sum().backward())
    assert ours == count_flops(lambda: stock(*(x.transpose(1, 2) for x in (q, k, k)))[0].sum().backward()) > 0


def test_flops_follow_each_sequences_length():
    q, ends, cache = torch.randn(9, 2, 8), torch.tensor([0, 2, 9]), torch.randn(2, 16, 2, 8)
    per_score = 2 * 2 * (8 + 8)
    assert count_flops(lambda: flash_ck.flash_attn_varlen_func(q, q, q, ends, ends, 7, 7)) == (4 + 49) * per_score
    arguments = (q[:2, None], cache, cache.clone(), q[:2, None], q[:2, None], None, None, torch.tensor([3, 9]))
    assert count_flops(lambda: flash_ck.flash_attn_with_kvcache(*arguments)) == (4 + 10) * per_score


def test_meta_tensors():
    q = torch.empty(2, 5, 4, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
    out, lse = flash_ck.flash_attn_func(q, q, q[..., :32], return_lse=True)
    out.sum().backward()
    assert (out.shape, lse.shape, q.grad.shape) == ((2, 5, 4, 32), (2, 4, 5), q.shape)


def test_autocast_casts_the_inputs(backend):
    q, k, v = backend.qkv(1, 16, 16)
    wide_q, packed = q.float().requires_grad_(), torch.stack([k, v], 2).float().requires_grad_()
    with pytest.raises(TypeError, match="dtype"):
        flash_ck.flash_attn_func(wide_q, k.float(), v)
    with torch.autocast(backend.device.type, torch.bfloat16):
        mixed = flash_ck.flash_attn_func(wide_q, k.float(), v, causal=True)
        from_packed = flash_ck.flash_attn_kvpacked_func(wide_q, packed, causal=True)
    from_packed.sum().backward()
    assert same_bits(mixed, flash_ck.flash_attn_func(q, k, v, causal=True)) and same_bits(from_packed, mixed)
    assert wide_q.grad.dtype == packed.grad.dtype == torch.float32


def test_autocast_follows_the_cache_and_never_copies_it(backend):
    q, k, v = backend.qkv(1, 1, 16)
    with torch.autocast(backend.device.type, torch.float16):
        out = flash_ck.flash_attn_with_kvcache(q.float(), k, v, q.float(), q.float(), cache_seqlens=0, causal=True)
    assert same_bits(out, q) and same_bits(k[:, :1], q)


def test_torch_func_grad(backend):
    def loss(q, k, v, sink):
        return flash_ck.flash_attn_func(q, k, v, causal=True, deterministic=True, learnable_sink=sink).sum()

    inputs = [x.requires_grad_() for x in (*backend.qkv(1, 9, 9, dtype=torch.float16), backend.rand(2))]
    gradients = torch.func.grad(loss, (0, 1, 2, 3))(*inputs)
    assert all(map(torch.equal, gradients, torch.autograd.grad(loss(*inputs), inputs)))


def test_gradcheck_of_every_feature():
    def attend(q, k, v, bias, sink):
        torch.manual_seed(1)
        options = {"bias": bias, "learnable_sink": sink, "alibi_slopes": torch.ones(2), "return_lse": True}
        return flash_ck.flash_attn_func(q, k, v, 0.3, window_size=(2, 0), softcap=2.0, **options)

    shapes = [(1, 3, 2, 2), (1, 4, 1, 2), (1, 4, 1, 3), (3, 4), (2,)]
    assert torch.autograd.gradcheck(attend, [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes])


def test_a_second_derivative_is_refused_and_not_dropped():
    qkv = torch.randn(1, 4, 3, 2, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(flash_ck.flash_attn_qkvpacked_func(qkv).sum(), qkv, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.sum().backward()
