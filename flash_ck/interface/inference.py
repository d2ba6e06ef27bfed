"""Attention over a KV cache. These calls have no backward pass."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from flash_ck import checks
from flash_ck.call import DENSE, PAGED, VARLEN, Attention, Request, cache_compute_dtype, check, key_slots, replaced
from flash_ck.interface.dispatch import checked
from flash_ck.ops import attention, library

New = tuple[Any, Any, Any, Any, Any, Any]  # k, v, rotary_cos, rotary_sin, cu_seqlens_k_new and rotary_seqlens
NOTHING_NEW: New = (None,) * 6


def on_cache(request: Request, new: New, interleaved: bool, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    call, observed = checked(request, _check_cache)
    k, v, cos, sin, offsets, starts = new
    if starts is not None and cos is None:
        raise ValueError("rotary_seqlens needs rotary_cos, which is None")
    if k is None and v is None:
        if cos is not None or sin is not None:
            raise ValueError("rotary_cos and rotary_sin need new keys to rotate, but k is None")
        if offsets is not None:
            raise ValueError("cu_seqlens_k_new needs new keys, but k is None")
        return _attend(call, observed, with_lse)
    k, v, cos, sin, offsets, starts = new = _check_append(call, *new)
    if observed or not library.are_plain(new):
        library.prepare_to_write(call.k, call.v)
        with torch.no_grad():
            return attention.append_forward(call, k, v, cos, sin, bool(interleaved), offsets, starts)
    results = attention.run_append_forward(call, k, v, cos, sin, bool(interleaved), offsets, starts, with_lse)
    increment_version((call.k, call.v))
    return results


def unified(request: Request, out: Tensor | None, with_lse: bool = False) -> Any:
    call, observed = checked(request, _check_unified)
    out, lse = _attend(call, observed, with_lse) if out is None else (out, _attend_into(call, out, observed, with_lse))
    return (out, lse) if with_lse else out


def fill(request: Request, out: Tensor) -> None:
    """A dense or varlen call, written to `out`."""
    call, observed = checked(request)
    _attend_into(call, out, observed, with_lse=False)


def _attend_into(call: Attention, out: Tensor, observed: bool, with_lse: bool) -> Tensor | None:
    checks.out(out, call.q, call.v)
    lse = None
    if observed or not library.are_plain((out,)):
        library.prepare_to_write(out)
        # torch.export cannot load a change of grad mode round an op that has no result.
        recorded = any(isinstance(x, Tensor) and x.requires_grad for x in (*call, *call.captured, out))
        with torch.no_grad() if recorded else contextlib.nullcontext():
            if with_lse:  # the op that writes in place has no LSE
                result, lse, _ = attention.forward(call, False, False, False)
                out.copy_(result)
            else:
                attention.forward_into(call, out)
        return lse
    if with_lse:
        lse = attention.run_forward(call, into=out)[1]
    else:
        attention.run_forward_into(call, out)
    increment_version(out)
    return lse


def _attend(call: Attention, observed: bool, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    if observed:
        with torch.no_grad():
            return attention.forward(call, False, False, False)[:2]
    return attention.run_forward(call)[:2] if with_lse else (attention.run_for_out(call), None)


def _check_unified(request: Request, autocast: torch.dtype | None) -> Attention:
    checks.axes("block_table", request.block_table, ("batch", "max_pages"))
    checks.axes("seqused_k", request.seqused_k, ("batch",))
    return check(request, autocast)


def _check_cache(request: Request, autocast: torch.dtype | None) -> Attention:
    q, k_cache, v_cache, block_table, ends = request.q, request.k, request.v, request.block_table, request.seqused_k
    if request.cu_seqlens_q is None:
        batch = checks.axes("q", q, DENSE)[0]
    else:
        checks.axes("q", q, VARLEN)
        batch = checks.sequence_count("cu_seqlens_q", request.cu_seqlens_q, q.device)
    entries, capacity, _, _ = checks.axes("k_cache", k_cache, DENSE if block_table is None else PAGED)
    if block_table is not None:
        if request.cache_batch_idx is not None:
            raise ValueError("cache_batch_idx must be None with block_table")
        capacity *= checks.axes("block_table", block_table, ("batch", "max_pages"))[1]
    elif request.cache_batch_idx is None and entries > batch and checks.axes("v_cache", v_cache, DENSE)[0] == entries:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    if ends is not None and not isinstance(ends, Tensor):
        length = checks.integer("cache_seqlens", ends)
        if not 0 <= length <= capacity - request.appended:
            limit = f"{capacity - request.appended} (the capacity less the new keys)"
            raise ValueError(f"cache_seqlens must be from 0 to {limit}, got {length}")
        ends = q.new_full((batch,), length, dtype=torch.int32)
    return check(replaced(request, k=k_cache, v=v_cache, seqused_k=ends), autocast)


def _check_append(call: Attention, k: Any, v: Any, cos: Any, sin: Any, offsets: Any, starts: Any) -> New:
    """The new keys and values and the rotary tables, cast if autocast is on."""
    if k is None:
        raise ValueError("k and v must be given together, but k is None")
    if call.seqused_k is None:
        raise ValueError("cache_seqlens must say where k and v go, but it is None")
    if call.appended > (capacity := key_slots(call)):
        raise ValueError(f"k must have at most the cache's capacity of {capacity} tokens, got {call.appended}")
    q, cache_dtype = call.q, call.k.dtype
    if (dtype := checks.autocast_dtype(q)) is not None:
        k, v, cos, sin = (checks.cast(x, cache_compute_dtype(call.k, dtype)) for x in (k, v, cos, sin))

    device, batch, (_, _, kv_heads, head_dim) = q.device, call.seqused_k.shape[0], call.k.shape
    rows: tuple[int, ...] = (batch, call.appended, kv_heads)
    if offsets is not None:
        checks.shaped("cu_seqlens_k_new", offsets, checks.INDEX, device, (batch + 1,))
        rows = (checks.axes("k", k, VARLEN)[0], kv_heads)
    dtypes = (q.dtype, *checks.HALF) if q.dtype in checks.FP8 else (q.dtype,)
    checks.shaped("k", k, dtypes if cache_dtype == q.dtype else (cache_dtype, *dtypes), device, (*rows, head_dim))
    if v is None:
        v = k[..., :0]  # a tracer cannot tell whether the caches are one, so the op does
    else:
        checks.shaped("v", v, (k.dtype,), device, (*rows, call.v.shape[3]))

    if cos is not None or sin is not None:
        positions, pairs = shape = checks.axes("rotary_cos", cos, ("positions", "rotary_dim / 2"))
        checks.tensor("rotary_cos", cos, dtypes, device)
        checks.shaped("rotary_sin", sin, (cos.dtype,), device, shape)
        least, reason = (capacity, "the cache's capacity") if starts is None else (1, "with rotary_seqlens")
        if positions < least or not 0 < 2 * pairs <= head_dim:
            limits = f"at least {least} rows ({reason}) and 1 to {head_dim // 2} columns"
            raise ValueError(f"rotary_cos must have {limits}, got {tuple(shape)}")
        if starts is not None:
            checks.shaped("rotary_seqlens", starts, checks.INDEX, device, (batch,))
    return k, v, cos, sin, offsets, starts
