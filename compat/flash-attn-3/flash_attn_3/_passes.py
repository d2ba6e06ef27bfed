"""The private passes, which Megatron and context-parallel libraries call. Clients inspect these signatures."""

import contextlib
from typing import Any

import torch
from torch import Tensor

import flash_ck
from flash_attn_3 import _cache
from flash_ck import checks
from flash_ck.call import Request
from flash_ck.interface import passes
from flash_ck.interface.dispatch import checked
from flash_ck.ops import overlap


def with_split_buffers(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last two are empty, as FlashAttention-3's are for a call that is not split."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """out, the LSE and two empty tensors. Autocast does not apply, so both passes see the same dtypes."""
    if out_ is not None:
        checks.out(out_, q, v)
        overlap.check_not_expanded("out", out_)
    options: dict[str, Any] = {"softmax_scale": softmax_scale, "causal": causal, "softcap": softcap, "return_lse": True}
    options |= {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale, "num_splits": num_splits}
    options |= {"window_size": (window_size_left, window_size_right), "attention_chunk": attention_chunk}
    options |= {"seqused_q": seqused_q, "qv": qv, "sm_margin": sm_margin}
    of_cache: dict[str, Any] = {"k_new": k_new, "v_new": v_new, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
    of_cache |= {"page_table": page_table, "kv_batch_idx": kv_batch_idx, "leftpad_k": leftpad_k}
    of_cache |= {"cu_seqlens_k_new": cu_seqlens_k_new}
    given = [name for name, value in of_cache.items() if value is not None]
    if given and cu_seqlens_k is not None:
        raise ValueError(f"{given[0]} must be None with cu_seqlens_k, whose keys are not in a cache")

    casts = checks.autocast_dtype(q) is not None
    with torch.autocast(q.device.type, enabled=False) if casts else contextlib.nullcontext():
        if cu_seqlens_k is not None:
            lengths: Any = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
            out, lse = flash_ck.flash_attn_varlen_func(q, k, v, *lengths, seqused_k=seqused_k, **options)
        elif given or cu_seqlens_q is not None:
            out, lse = _cache.attend(
                q, k, v, k_new, v_new, rotary_cos, rotary_sin, cache_seqlens=seqused_k, cache_batch_idx=kv_batch_idx,
                cache_leftpad=leftpad_k, page_table=page_table, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q,
                cu_seqlens_k_new=cu_seqlens_k_new, rotary_seqlens=seqlens_rotary, rotary_interleaved=rotary_interleaved,
                **options,
            )  # fmt: skip
        else:
            out, lse = flash_ck.flash_attn_func(q, k, v, seqused_k=seqused_k, **options)
    return with_split_buffers(out if out_ is None else out_.copy_(out), lse)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # spelled as clients pass it
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Overwrites dq, dk and dv, and returns the row sums of dout * out."""
    request = Request(
        "dense" if cu_seqlens_q is None and cu_seqlens_k is None else "varlen",
        q, k, v, softmax_scale, is_causal, (window_size_left, window_size_right), softcap, None,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_q=sequed_q, seqused_k=sequed_k,
        max_seqlen_q=0 if max_seqlen_q is None else max_seqlen_q,
        max_seqlen_k=0 if max_seqlen_k is None else max_seqlen_k, sm_margin=sm_margin,
    )  # fmt: skip
    call = checked(request, casts=False)[0]
    return passes.backward(call, out, softmax_lse, dout, (dq, dk, dv), None, deterministic)[-1]
