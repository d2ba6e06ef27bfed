"""Attention over a KV cache. These functions have no backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from flash_ck.backends.calls import Attention
from flash_ck.interface import checks
from flash_ck.interface.checks import Descale, Mod, Window
from flash_ck.interface.describe import DENSE, PAGED, cache_compute_dtype, describe
from flash_ck.ops import attention, library


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    diagonal: str | int = "bottom_right",
    return_lse: bool = False,
    seqused_q: Tensor | None = None,
    bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    score_mod: Mod = None,
    mask_mod: Mod = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
) -> Any:
    """Appends k and v to the cache in place, if they are given, and attends to it. See also `flash_attn_func`.

    Args:
        q: (batch, seqlen_q, heads, head_dim).
        k_cache, v_cache: (entries, capacity, kv_heads, head_dim); with `block_table`, (pages, page_size, ...).
        k, v: (batch, seqlen_new, kv_heads, head_dim). On their way into an fp8 cache they are divided by the descales.
        rotary_cos, rotary_sin: (positions, rotary_dim / 2), in q's dtype. New key t is rotated at cache_seqlens + t. So
            is query t if the call is causal or windowed; otherwise every query is rotated at cache_seqlens.
        cache_seqlens: An int or (batch,): where each sequence ends before the append. None is the whole cache. It is
            never updated.
        cache_batch_idx: (batch,): the cache entry of each sequence.
        cache_leftpad: (batch,): the first live slot of each sequence, which is its key 0.
        block_table: (batch, max_pages): key t of sequence n is in page block_table[n, t // page_size].
        rotary_interleaved: Whether channels pair as (2n, 2n + 1), or as (n, n + rotary_dim / 2).
        num_splits: 0 chooses. With 1, a sequence's result does not depend on the rest of the batch.
        return_softmax_lse, return_lse: Either returns (out, lse).
        bias, attn_mask: Broadcast to (batch, heads, seqlen_q, capacity).
        score_mod, mask_mod: q_idx counts from this call's first query, and kv_idx from the first live key.
    """
    batch = checks.axes("q", q, DENSE)[0]
    entries, capacity, _, _ = checks.axes("k_cache", k_cache, DENSE if block_table is None else PAGED)
    if block_table is not None:
        if cache_batch_idx is not None or cache_leftpad is not None:
            raise ValueError("cache_batch_idx and cache_leftpad must be None with block_table")
        capacity *= checks.axes("block_table", block_table, ("batch", "max_pages"))[1]
    elif cache_batch_idx is None and entries > batch and checks.axes("v_cache", v_cache, DENSE)[0] == entries:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    appended = 0 if k is None else checks.axes("k", k, DENSE)[1]
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        length = checks.integer("cache_seqlens", cache_seqlens)
        if not 0 <= length <= capacity - appended:
            limit = f"{capacity - appended} (the capacity less the new keys)"
            raise ValueError(f"cache_seqlens must be from 0 to {limit}, got {length}")
        cache_seqlens = q.new_full((batch,), length, dtype=torch.int32)

    call = describe(
        q, k_cache, v_cache, 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, diagonal,
        seqused_q, cache_seqlens, bias, attn_mask, learnable_sink, score_mod, mask_mod, q_descale, k_descale, v_descale,
        num_splits, None, block_table, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, appended=appended,
        names=("k_cache", "v_cache", "cache_seqlens", "learnable_sink"),
    )  # fmt: skip

    if k is None and v is None:
        if rotary_cos is not None or rotary_sin is not None:
            raise ValueError("rotary_cos and rotary_sin need new keys to rotate, but k is None")
        out, lse, _ = _infer(attention.forward, attention.run_forward, call, (), (False, False, False))
    else:
        new = _check_append(call, capacity, k, v, rotary_cos, rotary_sin)
        flags = (bool(rotary_interleaved),)
        out, lse = _infer(attention.append_forward, attention.run_append_forward, call, new, flags, (k_cache, v_cache))
    return (out, lse) if return_softmax_lse or return_lse else out


def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int | Tensor,
    seqused_k: Tensor,
    max_seqlen_k: int | Tensor,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    block_table: Tensor,
    softcap: float = 0.0,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    *,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    num_splits: int = 0,
) -> Tensor:
    """Prefill, chunked prefill and decode in one call on a paged cache. See also `flash_attn_varlen_func`.

    Args:
        q: (tokens, heads, head_dim): the newest tokens of each sequence, laid end to end.
        k, v: (pages, page_size, kv_heads, head_dim), with any strides. They already hold the new tokens.
        out: (tokens, heads, head_dim_v), filled in place and returned; or None.
        seqused_k: (batch,): each sequence's length, new tokens included.
        sinks: (heads,): one more logit in the softmax's denominator.
    """
    checks.axes("block_table", block_table, ("batch", "max_pages"))
    checks.axes("seqused_k", seqused_k, ("batch",))
    call = describe(
        q, k, v, 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, "bottom_right",
        None, seqused_k, None, None, sinks, None, None, q_descale, k_descale, v_descale,
        num_splits, (cu_seqlens_q, None, max_seqlen_q, max_seqlen_k), block_table,
        names=("k", "v", "seqused_k", "sinks"),
    )  # fmt: skip
    if out is None:
        return _infer(attention.forward, attention.run_forward, call, (), (False, False, False))[0]
    checks.out(out, call.q, v)
    _infer(attention.forward_into, attention.run_forward_into, call, (out,), (), (out,))
    return out


def _infer(
    op: Callable[..., Any],
    run: Callable[..., Any],
    call: Attention,
    tensors: tuple[Tensor | None, ...],
    flags: tuple[bool, ...],
    written: tuple[Tensor, ...] = (),
) -> Any:
    """Calls an op out of autograd's sight; or its kernel, when nothing is watching."""
    if library.is_observed(call, tensors):
        library.prepare_to_write(*written)
        with torch.no_grad():
            return op(call, *tensors, *flags)
    results = run(call, *tensors, *flags)
    if written:
        increment_version(written)
    return results


def _check_append(call: Attention, capacity: int, k: Any, v: Any, cos: Any, sin: Any) -> tuple[Tensor | None, ...]:
    """The new keys and values and the rotary tables, cast if autocast is on."""
    if k is None or v is None:
        raise ValueError(f"k and v must be given together, but {'k' if k is None else 'v'} is None")
    if call.seqused_k is None:
        raise ValueError("cache_seqlens must say where k and v go, but it is None")
    if call.appended > capacity:
        raise ValueError(f"k must have at most the cache's capacity of {capacity} tokens, got {call.appended}")
    q, cache_dtype = call.q, call.k.dtype
    if (dtype := checks.autocast_dtype(q)) is not None:
        k, v, cos, sin = (checks.cast(x, cache_compute_dtype(call.k, dtype)) for x in (k, v, cos, sin))

    device, (batch, _, _, head_dim) = q.device, q.shape
    dtypes: tuple[torch.dtype, ...] = (cache_dtype,)
    if cache_dtype in checks.FP8:
        dtypes += checks.HALF if q.dtype in checks.FP8 else (q.dtype,)
    checks.shaped("k", k, dtypes, device, (batch, call.appended, call.k.shape[2], head_dim))
    checks.shaped("v", v, (k.dtype,), device, (batch, call.appended, call.k.shape[2], call.v.shape[3]))

    if cos is not None or sin is not None:
        if q.dtype in checks.FP8 or k.dtype in checks.FP8:
            raise TypeError(f"rotary_cos needs q and k in 16 bits or more, got {q.dtype} and {k.dtype}")
        positions, pairs = shape = checks.axes("rotary_cos", cos, ("positions", "rotary_dim / 2"))
        checks.tensor("rotary_cos", cos, (q.dtype,), device)
        checks.shaped("rotary_sin", sin, (q.dtype,), device, shape)
        if positions < capacity or not 0 < 2 * pairs <= head_dim:
            limits = f"at least {capacity} rows (the cache's capacity) and 1 to {head_dim // 2} columns"
            raise ValueError(f"rotary_cos must have {limits}, got {tuple(shape)}")
    return k, v, cos, sin
