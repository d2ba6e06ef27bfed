"""Launches as they were written against release eff34ef. A new protocol takes a new field of `Problem`, so nothing
here is ever edited to pass."""

import math
from dataclasses import replace

import pytest
import torch

from flash_ck import rtc
from tests.released import runtimes
from tests.support.verify import verify

pytestmark = pytest.mark.core

BATCH, QUERIES, KEYS, HEADS, KV_HEADS, DIM = 2, 70, 136, 2, 1, 64
SIZES = rtc.Sizes(batch=BATCH, heads=HEADS, kv_heads=KV_HEADS, queries=QUERIES, keys=KEYS)
NUMBERS = {
    "batch": BATCH,
    "heads": HEADS,
    "kv_heads": KV_HEADS,
    "queries.tokens": QUERIES,
    "keys.tokens": KEYS,
    "scale": DIM**-0.5,
    "window_right": 0,
}
AXES = {"lse": "batch head token", "delta": "batch head token", "mask": "batch head token column"}


@pytest.fixture
def launch(backend):
    if backend.name not in ("sim:gfx942", "sim:sm_90a", "gpu", "gpu:portable") or torch.version.hip:
        pytest.skip("one target of each pipeline is enough")
    runtime = (runtimes.Cuda if backend.is_gpu else runtimes.Simulator)(backend.arch)
    pipeline = "hopper" if backend.is_hopper else "portable"

    def launch(problem, splits=1, **tensors):
        """Tensors of partial results have one more axis, in front."""
        solution = next(each for each in problem.solutions(backend.arch) if each.pipeline == pipeline)
        assert len(solution.kernels) == (3 if problem.op == "bwd" else 1)
        values = NUMBERS | {"splits": splits}
        for name, tensor in tensors.items():
            axes = ["split", *AXES.get(name, "batch token head column").split()][-tensor.dim() :]
            values[f"{name}.data"] = tensor.data_ptr()
            values |= {f"{name}.{axis}": stride for axis, stride in zip(axes, tensor.stride(), strict=True)}
        scratch = {
            name: tensors["q"].new_full((size,), 0x7F).byte() for name, size in solution.workspaces(SIZES).items()
        }
        values |= {name: memory.data_ptr() for name, memory in scratch.items()}
        maps = {name: runtime.tensor_map(tensors[name], box) for name, box in solution.tensor_boxes.items()}
        if maps:
            maps["keys_per_load"] = solution.tensor_boxes["k"][2]

        for kernel, blocks in zip(solution.kernels, solution.blocks(SIZES, splits), strict=True):
            is_hopper = maps and kernel.source == solution.source()
            argument = kernel.pack(values | {"work_items": blocks} | (maps if is_hopper else {}))
            runtime.launch(kernel, min(blocks, 3) if is_hopper and not problem.deterministic else blocks, argument)

    return launch


def unwritten(like, *shape, dtype=torch.float32):
    return like.new_full(shape, math.nan, dtype=dtype)


@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked, deterministic and split"])
def test_forward_and_backward(backend, launch, masked):
    mask = {"mask": backend.rand(BATCH, HEADS, QUERIES, KEYS) < 0.7} if masked else {}
    problem = rtc.Problem(op="fwd", dtype="bfloat16", head_dim=DIM, mask_dtype="bool" if masked else None, causal=True)

    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            out, lse = unwritten(q, *q.shape, dtype=q.dtype), unwritten(q, BATCH, HEADS, QUERIES)
            ctx.tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, **mask}
            launch(problem, **ctx.tensors)
            return out.clone(), lse.clone()

        @staticmethod
        def backward(ctx, dout, _):
            q, k, splits = ctx.tensors["q"], ctx.tensors["k"], 2 if masked else 1
            dq, delta = unwritten(q, *q.shape, dtype=q.dtype), unwritten(q, BATCH, HEADS, QUERIES)
            dk, dv = (unwritten(k, splits, *k.shape, dtype=torch.float32 if masked else k.dtype) for _ in range(2))
            backward = replace(problem, op="bwd", deterministic=masked, split_heads=masked)
            launch(backward, splits, **ctx.tensors, dout=dout, dq=dq, dk=dk, dv=dv, delta=delta)
            return dq, dk.sum(0).to(k.dtype), dv.sum(0).to(k.dtype)

    def attend(q, k, v, **_):
        return ByHand.apply(q, k, v)

    verify(
        backend, *backend.qkv(BATCH, QUERIES, KEYS, HEADS, KV_HEADS), attend, causal=True, attn_mask=mask.get("mask")
    )


def test_partial_results(backend, launch):
    def attend(q, k, v, **_):
        out, lse = unwritten(q, 2, *q.shape), unwritten(q, 2, BATCH, HEADS, QUERIES)
        launch(rtc.Problem(op="splitkv", dtype="bfloat16", head_dim=DIM), 2, q=q, k=k, v=v, out=out, lse=lse)
        return (out * lse.softmax(0).mT[..., None]).sum(0).bfloat16(), lse.logsumexp(0)

    verify(backend, *backend.qkv(BATCH, QUERIES, KEYS, HEADS, KV_HEADS), attend, train=(), causal=True)
