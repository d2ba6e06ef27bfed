"""Merging attention that was computed in parts."""

from torch import Tensor

from flash_ck import autograd, checks
from flash_ck.limits import MAX_HEAD_DIM, MAX_SPLITS


def flash_attn_combine(out_partial: Tensor, lse_partial: Tensor) -> tuple[Tensor, Tensor]:
    """The attention over all keys, from that over each of several disjoint sets of them. Differentiable.

    Args:
        out_partial: (parts, batch, seqlen_q, heads, head_dim_v), in fp32, fp16 or bf16.
        lse_partial: fp32, (parts, batch, heads, seqlen_q). Where it is -inf, that row of `out_partial` is ignored.

    Returns:
        out, in the dtype of `out_partial`, and lse: the same shapes without their first axis.
    """
    layout = ("parts", "batch", "seqlen_q", "heads", "head_dim_v")
    parts, batch, queries, heads, head_dim = checks.axes("out_partial", out_partial, layout)
    device = out_partial.device
    checks.tensor("out_partial", out_partial, checks.FLOAT if out_partial.is_cuda else checks.FLOAT_OR_DOUBLE, device)
    if not (0 < parts <= MAX_SPLITS and 0 < head_dim <= MAX_HEAD_DIM):
        limits = f"1 to {MAX_SPLITS} parts and a head dim from 1 to {MAX_HEAD_DIM}"
        raise ValueError(f"out_partial must have {limits}, got {parts} and {head_dim}")
    checks.shaped("lse_partial", lse_partial, (checks.lse_dtype(out_partial),), device, (parts, batch, heads, queries))
    return autograd.merge(out_partial, lse_partial)
