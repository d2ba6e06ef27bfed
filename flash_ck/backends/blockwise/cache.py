"""Appending to a KV cache: rotate, quantise, scatter."""

import torch
from torch import Tensor

from flash_ck.backends.protocol import Append


def _widen(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _rows(table: Tensor, positions: Tensor) -> Tensor:
    stored = table.view(torch.uint8) if table.itemsize == 1 else table  # torch 2.8 cannot index fp8
    return stored[positions].view(table.dtype)


def _rotate(call: Append, x: Tensor, positions: Tensor) -> Tensor:
    assert call.rotary_cos is not None and call.rotary_sin is not None
    positions = positions.clamp(max=len(call.rotary_cos) - 1)  # a query that does not advance may be just past it
    cos, sin = (_widen(_rows(table, positions))[:, None] for table in (call.rotary_cos, call.rotary_sin))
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


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """fp8 saturates."""
    if dtype.itemsize > 1 or x.dtype == dtype:
        return x.to(dtype)
    largest = torch.finfo(dtype).max
    return _widen(x).clamp(-largest, largest).to(dtype)


def _divided(x: Tensor, descale: Tensor, sequences: Tensor) -> Tensor:
    descale = torch.atleast_2d(descale)
    return _widen(x) / (descale if len(descale) == 1 else descale[sequences])[..., None]


def _tokens(x: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """The sequence of each of x's tokens, up to the last live one, and its place there."""
    if cu_seqlens is None:
        cu_seqlens = torch.arange(len(x) + 1, device="cpu") * x.shape[1]
    sequences = torch.repeat_interleave(cu_seqlens.long().diff())
    return sequences, torch.arange(len(sequences), device="cpu") - cu_seqlens[sequences]


def _places(call: Append, sequences: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Each new token's cache entry or page, and its slot there."""
    page = call.k_cache.shape[1]
    if call.slot_mapping is not None:
        return call.slot_mapping[steps] // page, call.slot_mapping[steps] % page
    assert call.cache_seqlens is not None
    slots = call.cache_seqlens[sequences] + steps
    if call.block_table is not None:
        return call.block_table[sequences, slots // page], slots % page
    return sequences if call.cache_batch_idx is None else call.cache_batch_idx[sequences], slots


def append(call: Append, rotated_q: Tensor | None) -> None:
    sequences, steps = _tokens(call.k if call.slot_mapping is None else call.k[None], call.cu_seqlens_k_new)
    k, v = (None if x is None else x.flatten(0, -3)[: len(steps)] for x in (call.k, call.v))
    if rotated_q is not None:
        starts = call.cache_seqlens if call.rotary_seqlens is None else call.rotary_seqlens
        assert starts is not None and k is not None and call.q is not None
        k = _rotate(call, k, starts[sequences] + steps)
        owners, advances = _tokens(call.q, call.cu_seqlens_q)
        positions = starts[owners] + advances * call.queries_advance
        q = _rotate(call, call.q.flatten(0, -3)[: len(owners)], positions)
        rotated_q.flatten(0, -3)[: len(owners)] = _rounded(q, rotated_q.dtype)
    if call.ends is not None:
        assert call.cache_seqlens is not None and call.cu_seqlens_k_new is not None
        call.ends.copy_(call.cache_seqlens + call.cu_seqlens_k_new.diff())

    entries, slots = _places(call, sequences, steps)
    kept = (entries >= 0) & (entries < len(call.k_cache))  # the kernel drops the others too
    for cache, new, descale in ((call.k_cache, k, call.k_descale), (call.v_cache, v, call.v_descale)):
        if new is not None:
            if descale is not None and call.k.dtype != cache.dtype:
                new = _divided(new, descale, sequences)
            new = _rounded(new, cache.dtype)
            if cache.itemsize == 1:  # torch 2.8 cannot index fp8
                cache, new = cache.view(torch.uint8), new.view(torch.uint8)
            cache[entries[kept], slots[kept]] = new[kept]
