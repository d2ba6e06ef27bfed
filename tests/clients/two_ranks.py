"""One of two gloo ranks. Each check compares what the ranks do together with what one process does alone."""

import datetime
import importlib.util
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import flash_ck
from tests.support import reference, tolerance

rank = int(sys.argv[1])


def with_gradients(out, inputs, dout):
    return [out, *torch.autograd.grad(out, inputs, dout)]


def ddp():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return flash_ck.flash_attn_qkvpacked_func(super().forward(x).unflatten(-1, (3, 2, 8)), causal=True)

    layer, x = Layer(16, 48), torch.randn(4, 9, 16)
    expected = torch.autograd.grad(layer(x).square().mean(), layer.weight)[0]
    parallel = torch.nn.parallel.DistributedDataParallel(layer)
    parallel(x.chunk(2)[rank]).square().mean().backward()
    torch.testing.assert_close(layer.weight.grad, expected)


def dtensor():
    flash_ck.integrations.dtensor.register()
    mesh, gain, slopes = init_device_mesh("cpu", (2,)), torch.rand(2, 4), torch.rand(4)

    def attend(q, k, v, bias, sink):
        options = {"bias": bias, "learnable_sink": sink, "alibi_slopes": slopes, "seqused_k": torch.tensor([8, 5])}
        return flash_ck.flash_attn_func(q, k, v, causal=True, score_mod=lambda s, b, h, i, j: s * gain[b, h], **options)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    # Over the batch, over the heads, with one KV head for all, over tokens (which are gathered), and compiled.
    for axis, kv_heads, function in ((0, 2, attend), (2, 2, attend), (2, 1, attend), (1, 2, attend), (2, 2, compiled)):
        shapes = ((2, 6, 4, 8), (2, 8, kv_heads, 8), (2, 8, kv_heads, 8), (6, 8), (4,))
        whole, dout = [torch.randn(shape, requires_grad=True) for shape in shapes], torch.randn(shapes[0])
        placements = [Shard(axis) if x.dim() == 4 and x.shape[axis] > 1 else Replicate() for x in whole]
        parts = [
            distribute_tensor(x.detach(), mesh, [p]).requires_grad_() for x, p in zip(whole, placements, strict=True)
        ]
        out = function(*parts)
        assert out.placements == (Replicate() if axis == 1 else Shard(axis),)
        found = with_gradients(out, parts, distribute_tensor(dout, mesh, out.placements))
        torch.testing.assert_close([x.full_tensor() for x in found], with_gradients(attend(*whole), whole, dout))

    qkv, ends = torch.randn(9, 3, 2, 8), torch.tensor([0, 4, 9])
    parts = distribute_tensor(qkv, mesh, [Shard(2)])
    found, expected = (flash_ck.flash_attn_varlen_qkvpacked_func(x, ends, 5, return_lse=True) for x in (parts, qkv))
    torch.testing.assert_close([x.full_tensor() for x in found], list(expected))
    random_bytes = flash_ck.flash_attn_varlen_qkvpacked_func(parts, ends, 5, 0.5, return_attn_probs=True)[2]
    assert not torch.equal(*random_bytes.full_tensor())


def all_gather():
    from flash_attn.utils.distributed import all_gather

    whole, douts = torch.randn(3, 4).T, torch.randn(2, 3, 4).mT
    part = whole.chunk(2)[rank].requires_grad_()
    found = with_gradients(all_gather(part, dist.group.WORLD), part, douts[rank])
    torch.testing.assert_close(found, [whole, douts.sum(0).chunk(2)[rank]])


def ring():
    if importlib.util.find_spec("transformers"):  # ring-flash-attn 0.1.8 imports a name that transformers has dropped
        importlib.import_module(
            "transformers.modeling_flash_attention_utils"
        ).is_flash_attn_greater_or_equal_2_10 = None
    import ring_flash_attn as ring

    ends = torch.tensor([0, 8, 16], dtype=torch.int32)

    def varlen(q, k, v, causal):
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        return ring.ring_flash_attn_varlen_func(*tokens, ends, 8, causal=causal).view_as(q)

    def halves(x):
        return x.chunk(2, 1)[rank].contiguous()

    def zigzag(x):
        return torch.cat([x.chunk(4, 1)[rank], x.chunk(4, 1)[3 - rank]], 1)

    for function, shard, causal in (
        (ring.ring_flash_attn_func, halves, False),
        (ring.ring_flash_attn_func, halves, True),
        (ring.zigzag_ring_flash_attn_func, zigzag, True),
        (ring.stripe_flash_attn_func, lambda x: x[:, rank::2].contiguous(), True),
        (varlen, halves, True),
    ):
        *whole, dout = torch.randn(4, 2, 16, 2, 16, dtype=torch.bfloat16)
        parts = [shard(x).requires_grad_() for x in whole]
        found = with_gradients(function(*parts, causal=causal), parts, shard(dout))

        references = []
        for dtype in (torch.bfloat16, torch.float64):
            inputs = [x.to(dtype).requires_grad_() for x in whole]
            result = reference.attention(*inputs, dtype, causal=causal)
            references.append(with_gradients(result.out, inputs, dout.to(dtype)))
        terms = {"out": tolerance.out_terms(result), **tolerance.gradient_terms(result, dout, None, 2, None)}
        for name, actual, plain, exact in zip(("out", "q", "k", "v"), found, *references, strict=True):
            factor = tolerance.FORWARD_FACTOR if name == "out" else tolerance.GRADIENT_FACTOR
            least = shard(tolerance.floor(exact, terms[name], torch.bfloat16))
            tolerance.assert_within(f"{function.__name__}: {name}", actual, shard(exact), shard(plain), factor, least)


store = f"file://{sys.argv[2]}"
dist.init_process_group("gloo", store, datetime.timedelta(seconds=120), world_size=2, rank=rank)
for check in sys.argv[3:]:
    torch.manual_seed(0)
    {"ddp": ddp, "dtensor": dtensor, "all_gather": all_gather, "ring": ring}[check]()
dist.destroy_process_group()
