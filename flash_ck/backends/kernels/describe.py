"""What the forward and backward passes share of a call: its sizes, its Problem and its kernel arguments."""

from typing import Any

from torch import Tensor

from flash_ck.backends.calls import Attention
from flash_ck.backends.kernels import conform
from flash_ck.backends.kernels.plan import Arguments, Planner
from flash_ck.mods import device_source
from flash_ck.rtc import Problem, Sizes
from flash_ck.rtc.kernel import UNLIMITED
from flash_ck.rtc.targets import Target
from flash_ck.rtc.tuning import length_class

_ALIGNED_RUN = 8  # elements of a bias or mask; no lane loads more at once

TOKEN_AXES = "batch token head column"
LSE_AXES = "batch head token"
PAIR_AXES = "batch head token column"


def sizes_of(call: Attention) -> Sizes:
    q, k = call.q, call.k
    return Sizes(
        batch=q.size(0) if call.cu_seqlens_q is None else call.cu_seqlens_q.numel() - 1,
        heads=q.size(-2),
        kv_heads=k.size(-2),
        queries=q.size(-3),
        keys=call.key_slots if k.numel() else 0,
        packed_queries=q.dim() == 3,
        packed_keys=k.dim() == 3,
    )


def longest(call: Attention) -> tuple[int, int]:
    """A guess at the most queries and keys of one sequence, for tuning."""
    sizes = sizes_of(call)
    return min(call.max_seqlen_q or UNLIMITED, sizes.queries), min(call.max_seqlen_k or UNLIMITED, sizes.keys)


def _is_aligned(tensor: Tensor | None) -> bool:
    if tensor is None:
        return True
    strides = [stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    runs = [tensor.size(-1), *strides]
    whole = tensor.stride(-1) == 1 and not any(run % _ALIGNED_RUN for run in runs)
    return whole and tensor.data_ptr() % min(16, _ALIGNED_RUN * tensor.itemsize) == 0


def _shares_bias(call: Attention) -> bool:
    bias = call.bias
    return bias is not None and bias.dim() == 4 and (bias.size(0) == 1 or bias.stride(0) == 0) and bias.size(1) > 1


def problem_of(call: Attention, op: str, *, seqlen_q: int, seqlen_k: int, **more: Any) -> Problem:
    return Problem(
        op=op,
        dtype=call.q.dtype,
        cache_dtype=call.k.dtype,
        head_dim=call.q.size(-1),
        value_dim=conform.padded_dim(call.v.size(-1), call.v.itemsize),
        softcap=call.softcap > 0,
        alibi=call.alibi_slopes is not None,
        dropout=call.dropout_p > 0,
        bias_dtype=None if call.bias is None else call.bias.dtype,
        mask_dtype=None if call.attn_mask is None else call.attn_mask.dtype,
        aligned_bias=_is_aligned(call.bias),
        aligned_mask=_is_aligned(call.attn_mask),
        mods=device_source(call.mods),
        causal=call.window_right >= 0,
        seqlen_q=length_class(seqlen_q, 16),
        seqlen_k=length_class(seqlen_k),
        **more,
    )


def heads_per_sweep(call: Attention, target: Target, *, head_bytes: int, sharing: int, evens_out: bool = False) -> int:
    """How many heads to deal together. `sharing` of them read the same `head_bytes`, over and over.

    Tiles of unequal length even out best when the longest of many heads go first. Equal ones gain nothing from that.
    """
    evens_out |= call.window_right >= 0 or call.window_left >= 0 or call.cu_seqlens_q is not None
    fitting = 1 << (max((target.l2_mib << 20) // max(head_bytes, 1), 1).bit_length() - 1) if evens_out else 1
    heads = max(fitting * sharing, call.q.size(0) if _shares_bias(call) else 1)
    return min(-(-heads // target.dies) * target.dies, 2**30)


def attention_arguments(planner: Planner, call: Attention) -> Arguments:
    sizes = sizes_of(call)
    buffer = planner.buffer
    pairwise_keys = [t.size(-1) for t in (call.bias, call.attn_mask) if t is not None and t.size(-1) != 1]
    arguments = Arguments(
        batch=sizes.batch,
        heads=sizes.heads,
        kv_heads=sizes.kv_heads,
        key_columns=call.k.size(-1),
        value_columns=call.v.size(-1),
        window_left=call.window_left,
        window_right=call.window_right,
        diagonal=call.diagonal or 0,
        bottom_right=call.diagonal is None,
        scale=call.scale,
        softcap=call.softcap,
        bias_keys=min(pairwise_keys, default=UNLIMITED),
        keep_threshold=call.keep_threshold,
        keep_scale=1 / (1 - call.dropout_p),
        batch_first=_shares_bias(call),
    )
    arguments.numbers |= {"queries.tokens": sizes.queries, "keys.tokens": sizes.keys, "keys.appended": call.appended}
    for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v)):
        arguments.view(name, buffer(tensor), TOKEN_AXES)
    arguments.view("alibi_slopes", buffer(call.alibi_slopes), "batch head")
    arguments.view("bias", buffer(call.bias), PAIR_AXES)
    arguments.view("mask", buffer(call.attn_mask), PAIR_AXES)
    arguments.pointer("queries.offsets", buffer(call.cu_seqlens_q))
    arguments.pointer("queries.used", buffer(call.seqused_q))
    arguments.pointer("keys.offsets", buffer(call.cu_seqlens_k))
    arguments.pointer("keys.used", buffer(call.seqused_k))
    arguments.pointer("rng_state", buffer(call.rng_state))
    for i, tensor in enumerate(call.captured):
        arguments.pointer(f"captured.{i}.data", buffer(tensor))
        for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
            arguments.numbers |= {f"captured.{i}.sizes.{axis}": size, f"captured.{i}.strides.{axis}": stride}
    return arguments


def add_cache(
    arguments: Arguments, planner: Planner, cache: Tensor, entries: Tensor | None, table: Tensor | None
) -> None:
    arguments.pointer("cache.entries", planner.buffer(entries))
    arguments.view("cache.block_table", planner.buffer(table), "batch column")
    arguments.numbers |= {"cache.entry_count": min(cache.size(0), UNLIMITED), "cache.page_size": cache.size(1)}
