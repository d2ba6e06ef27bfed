"""Appending to a KV cache: rotate, quantise, scatter."""

import torch
from torch import Tensor

from flash_ck.backends.protocol import Append


def _widen(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _rotate(call: Append, x: Tensor, positions: Tensor) -> Tensor:
    assert call.rotary_cos is not None and call.rotary_sin is not None
    cos, sin = (_widen(table[positions])[:, :, None] for table in (call.rotary_cos, call.rotary_sin))
    pairs = cos.shape[-1]
    if call.rotary_interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    x = _widen(x)
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., first] * sin + x[..., second] * cos
    return rotated


def _stored(x: Tensor, dtype: torch.dtype, descale: Tensor | None) -> Tensor:
    if dtype.itemsize > 1 or x.dtype == dtype:
        return x.to(dtype)
    x = _widen(x) if descale is None else _widen(x) / torch.atleast_2d(descale)[:, None, :, None]
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype)


def append(call: Append, rotated_q: Tensor | None) -> None:
    starts = call.cache_seqlens.long()[:, None]
    slots = starts + torch.arange(call.k.shape[1], device="cpu")
    k = call.k if call.rotary_cos is None else _rotate(call, call.k, slots)
    if call.q is not None and rotated_q is not None:
        steps = torch.arange(call.q.shape[1], device="cpu") * call.queries_advance
        rotated_q.copy_(_rotate(call, call.q, starts + steps))

    has_slot = slots >= 0
    if call.block_table is not None:
        page = call.k_cache.shape[1]
        entries, slots = call.block_table.gather(1, slots.clamp(min=0) // page), slots % page
    elif call.cache_batch_idx is not None:
        entries = call.cache_batch_idx[:, None]
    else:
        entries = torch.arange(len(slots), device="cpu")[:, None]
    kept = has_slot & (entries >= 0)  # the kernel drops the others too
    places = entries.expand_as(slots)[kept], slots[kept]
    for cache, new, descale in ((call.k_cache, k, call.k_descale), (call.v_cache, call.v, call.v_descale)):
        new = _stored(new, cache.dtype, descale)
        if cache.itemsize == 1:  # torch 2.8 cannot index fp8
            cache, new = cache.view(torch.uint8), new.view(torch.uint8)
        cache[places] = new[kept]
