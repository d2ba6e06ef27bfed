"""A step of continuous batching in one layer, on the cache where it lies.

Nothing here reads a tensor's values on the host, so a captured CUDA graph serves every later step of its shapes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_ck import flash_attn_combine, flash_attn_varlen_func, flash_attn_with_kvcache


class Step(NamedTuple):
    """A slot is a token's place in the pages. A step may be padded with idle tokens, and sequences of length 0."""

    k_pages: Tensor  # (pages, page_size, kv_heads, head_dim)
    v_pages: Tensor
    spare_page: int  # takes what padding writes
    window: int | None  # a sliding layer keeps each sequence's last `window` tokens, in a ring
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor  # the cached keys that are still in reach, and the new ones
    max_seqlen_q: int
    max_seqlen_k: int
    block_table: Tensor | None  # only where every sequence decodes; then it stands in for the slots
    write_slots: Tensor  # one for each new token
    read_slots: Tensor  # one for each key, but for a sliding layer's new ones; empty if no key is cached


def attend(q: Tensor, k: Tensor, v: Tensor, step: Step, **options: Any) -> Tensor:
    """Stores the new tokens, (tokens, heads, head_dim), and attends."""
    options["window_size"] = (-1 if step.window is None else step.window - 1, 0)
    if step.block_table is not None:
        return _decode_by_table(q, k, v, step, step.block_table, options)
    if not len(step.read_slots):
        _store(k, v, step)
        return _attend_to_new(q, k, v, step, options)
    if step.window is None:
        _store(k, v, step)
        page_size = step.k_pages.shape[1]
        table = _slots(step, step.max_seqlen_k, page_size) // page_size
        return _attend_to_pages(q, step.k_pages, step.v_pages, table, step.cu_seqlens_k, step, options)
    if step.max_seqlen_q == 1:
        return _decode_in_ring(q, k, v, step, step.window, options)
    return _prefill_in_ring(q, k, v, step, step.window, options)


def _decode_by_table(q: Tensor, k: Tensor, v: Tensor, step: Step, table: Tensor, options: dict[str, Any]) -> Tensor:
    cached = step.cu_seqlens_k.diff() - 1
    table = table.masked_fill(cached[:, None] < 0, step.spare_page)
    return flash_attn_with_kvcache(
        q[:, None], step.k_pages, step.v_pages, k[:, None], v[:, None],
        cache_seqlens=cached.clamp(min=0), block_table=table, **options,
    )[:, 0]  # fmt: skip


def _decode_in_ring(q: Tensor, k: Tensor, v: Tensor, step: Step, window: int, options: dict[str, Any]) -> Tensor:
    """One new token takes the slot of the key that has just gone out of reach."""
    _store(k, v, step)
    table = _slots(step, min(window, step.max_seqlen_k))
    newest = (step.cu_seqlens_k.diff() - 1).clamp(min=0).long()
    table.scatter_(1, newest[:, None], step.write_slots[: len(table), None])
    return _attend_to_pages(q, *_one_token_pages(step), table, step.cu_seqlens_k, step, options)


def _prefill_in_ring(q: Tensor, k: Tensor, v: Tensor, step: Step, window: int, options: dict[str, Any]) -> Tensor:
    """Several new tokens overwrite keys that the first of them see, so the cached keys are attended to beforehand."""
    cu_cached = step.cu_seqlens_k - step.cu_seqlens_q
    first_in_reach = cu_cached.diff() - (window - 1)
    options["return_lse"] = True
    for_cached = options | {"window_size": (-1, -1), "learnable_sink": None}
    for_cached["mask_mod"] = lambda b, h, q_idx, kv_idx: kv_idx >= q_idx + first_in_reach[b]
    table = _slots(step, min(window, step.max_seqlen_k))
    cached = _attend_to_pages(q, *_one_token_pages(step), table, cu_cached, step, for_cached)
    _store(k, v, step)
    new = _attend_to_new(q, k, v, step, options)
    out_partial, lse_partial = (torch.stack(parts)[:, None] for parts in zip(cached, new, strict=True))
    return flash_attn_combine(out_partial, lse_partial)[0][0]


def _store(k: Tensor, v: Tensor, step: Step) -> None:
    step.k_pages.flatten(0, 1).index_copy_(0, step.write_slots, k)
    step.v_pages.flatten(0, 1).index_copy_(0, step.write_slots, v)


def _slots(step: Step, keys: int, stride: int = 1) -> Tensor:
    """For each sequence, those of its keys `range(0, keys, stride)`. Past its length they mean nothing."""
    places = step.cu_seqlens_k[:-1, None] + torch.arange(0, keys, stride, device=step.read_slots.device)
    return step.read_slots[places.clamp(max=len(step.read_slots) - 1)]


def _one_token_pages(step: Step) -> tuple[Tensor, Tensor]:
    """A ring's oldest key may lie anywhere in a page."""
    return step.k_pages.flatten(0, 1)[:, None], step.v_pages.flatten(0, 1)[:, None]


def _attend_to_new(q: Tensor, k: Tensor, v: Tensor, step: Step, options: dict[str, Any]) -> Any:
    ends, longest = step.cu_seqlens_q, step.max_seqlen_q
    return flash_attn_varlen_func(q, k, v, ends, ends, longest, longest, **options)


def _attend_to_pages(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, cu_seqlens_k: Tensor, step: Step, options: dict[str, Any]
) -> Any:
    longest = step.max_seqlen_q, table.shape[1] * k.shape[1]
    return flash_attn_varlen_func(q, k, v, step.cu_seqlens_q, cu_seqlens_k, *longest, block_table=table, **options)
