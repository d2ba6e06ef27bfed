"""FlashAttention-3's public functions. Clients inspect these signatures, so they are spelled out.

`pack_gqa` and `scheduler_metadata` are hints that change no result. flash_ck makes those choices itself.
"""

from typing import Any

import torch
from torch import Tensor

import flash_ck
from flash_attn_3 import _cache, _forward_only
from flash_attn_3._passes import _flash_attn_backward, _flash_attn_forward, with_split_buffers
from flash_ck import checks
from flash_ck.call import DENSE
from flash_ck.checks import Descale, Window
from flash_ck.interface.dispatch import unpack
from flash_ck.limits import MAX_SPLITS

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """See `flash_ck.flash_attn_func`. `return_attn_probs` gives (out, lse)."""
    return _forward_only.attend(
        flash_ck.flash_attn_func,
        q, k, v, 0.0, softmax_scale, causal, softcap=softcap, deterministic=deterministic, return_lse=return_attn_probs,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, num_splits=num_splits,
        window_size=window_size, attention_chunk=attention_chunk, sm_margin=sm_margin, qv=qv,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, seqlen, 3, heads, head_dim), or (batch, seqlen, num_heads_q + 2 * kv_heads, head_dim)."""
    if num_heads_q is None or (isinstance(qkv, Tensor) and qkv.dim() == 5):
        _, q, k, v = unpack("qkv", qkv, 3, DENSE)
    else:
        all_heads, heads = checks.axes("qkv", qkv, DENSE)[2], checks.integer("num_heads_q", num_heads_q)
        if not 0 < heads < all_heads or (all_heads - heads) % 2:
            raise ValueError(f"num_heads_q must leave k and v equal shares of qkv's {all_heads} heads, got {heads}")
        kv_heads = (all_heads - heads) // 2
        q, k, v = qkv.split([heads, kv_heads, kv_heads], 2)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        deterministic=deterministic, sm_margin=sm_margin, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """See `flash_ck.flash_attn_varlen_func`. `return_attn_probs` gives (out, lse)."""
    return _forward_only.attend(
        flash_ck.flash_attn_varlen_func,
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0.0, softmax_scale, causal,
        softcap=softcap, deterministic=deterministic, return_lse=return_attn_probs, num_splits=num_splits,
        seqused_q=seqused_q, seqused_k=seqused_k, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        window_size=window_size, attention_chunk=attention_chunk, sm_margin=sm_margin, qv=qv,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """See `flash_ck.flash_attn_with_kvcache`. With `cu_seqlens_q`, q is (tokens, heads, head_dim).

    `return_softmax_lse` gives out, the LSE and two empty tensors.
    """
    result = _cache.attend(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens=cache_seqlens, cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad, page_table=page_table, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q,
        cu_seqlens_k_new=cu_seqlens_k_new, rotary_seqlens=rotary_seqlens, rotary_interleaved=rotary_interleaved,
        window_size=window_size, attention_chunk=attention_chunk, sm_margin=sm_margin, qv=qv,
        softmax_scale=softmax_scale, causal=causal, softcap=softcap, num_splits=num_splits,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, return_lse=return_softmax_lse,
    )  # fmt: skip
    return with_split_buffers(*result) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """As `flash_ck.flash_attn_combine`, but heads are the last axis of both LSEs."""
    shape = checks.axes("out_partial", out_partial, ("parts", *DENSE))
    checks.shaped("lse_partial", lse_partial, (checks.lse_dtype(out_partial),), out_partial.device, shape[:-1])
    if out_dtype is not None and out_dtype not in checks.FLOAT:
        raise TypeError(f"out_dtype must be fp16, bf16 or fp32, got {out_dtype}")
    dtype = out_partial.dtype if out_dtype is None else out_dtype
    if out is not None:
        checks.shaped("out", out, (dtype,), out_partial.device, shape[1:])
    lse_partial = lse_partial.mT
    if MAX_SPLITS < shape[0] <= MAX_SPLITS**2:  # FlashAttention-3 takes more parts than one merge does
        groups = map(flash_ck.flash_attn_combine, out_partial.split(MAX_SPLITS), lse_partial.split(MAX_SPLITS))
        out_partial, lse_partial = map(torch.stack, zip(*groups, strict=True))
    merged, lse = flash_ck.flash_attn_combine(out_partial, lse_partial)
    return merged.to(dtype) if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """A tensor that nothing reads: flash_ck's kernels schedule their work from the lengths."""
    checks.axes("cache_seqlens", cache_seqlens, ("batch",))
    return cache_seqlens.new_zeros(1, dtype=torch.int32)
