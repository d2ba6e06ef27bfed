"""Attention over a KV cache, whose queries may be ragged here. It has no backward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import flash_ck
from flash_attn_3._chunks import Tokens, band
from flash_attn_3._refusals import refuse
from flash_ck import checks
from flash_ck.call import DENSE, PAGED


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    seqlens: int | Tensor | None
    batch_idx: Tensor | None
    leftpad: Tensor | None
    page_table: Tensor | None


class Append(NamedTuple):
    k: Tensor | None
    v: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_seqlens: Tensor | None
    interleaved: bool


def attend(
    queries: Tokens, max_seqlen_q: int | None, cache: Cache, new: Append, window_size: checks.Window, chunk: int,
    **options: Any,
) -> Any:  # fmt: skip
    """`options` are keywords that flash_ck's cache and varlen functions share."""
    if new.rotary_cos is not None and new.rotary_seqlens is not cache.seqlens:
        refuse(" or cache_seqlens itself", rotary_seqlens=new.rotary_seqlens)
    if cache.page_table is not None:
        refuse(" with page_table", cache_leftpad=cache.leftpad)
        if cache.batch_idx is not None:
            cache = Cache(cache.k, cache.v, cache.seqlens, None, None, _rows(cache.page_table, cache.batch_idx))
    if queries.cu_seqlens is not None:
        refuse(" with cu_seqlens_q", k=new.k, v=new.v, cache_leftpad=cache.leftpad)
        refuse(" with cu_seqlens_q", rotary_cos=new.rotary_cos, rotary_sin=new.rotary_sin)
        return _attend_ragged(queries, max_seqlen_q, cache, window_size, chunk, options)
    keys = Tokens("k", cache.k, None, _live_keys(queries.tensor, cache, new) if chunk else None)
    return flash_ck.flash_attn_with_kvcache(
        queries.tensor, cache.k, cache.v, new.k, new.v, new.rotary_cos, new.rotary_sin,
        cache.seqlens, cache.batch_idx, cache.leftpad, cache.page_table, rotary_interleaved=new.interleaved,
        seqused_q=queries.seqused, **band(window_size, chunk, queries, keys), **options,
    )  # fmt: skip


def _attend_ragged(
    queries: Tokens, max_seqlen_q: Any, cache: Cache, window_size: checks.Window, chunk: int, options: dict[str, Any]
) -> Any:
    """A cache that has no pages is read as one page to an entry."""
    entries, _, _, _ = checks.axes("k_cache", cache.k, DENSE if cache.page_table is None else PAGED)
    device, cu_seqlens_q, table = cache.k.device, queries.cu_seqlens, cache.page_table
    batch = checks.sequence_count("cu_seqlens_q", cu_seqlens_q, device)
    if cache.batch_idx is not None:
        checks.shaped("cache_batch_idx", cache.batch_idx, checks.INDEX, device, (batch,))
        table = cache.batch_idx[:, None]
    elif table is None:
        if entries < batch:
            raise ValueError(f"k_cache must have an entry for each of the {batch} sequences, got {entries}")
        table = torch.arange(batch, dtype=torch.int32, device=device)[:, None]
    ends = _ends(cache, batch)
    lengths: Any = (cu_seqlens_q, None, max_seqlen_q, _capacity(cache))  # `seqused_k` gives the keys' lengths
    options |= band(window_size, chunk, queries, Tokens("k", cache.k, None, ends))
    options |= {"block_table": table, "seqused_q": queries.seqused, "seqused_k": ends}
    with torch.no_grad():
        return flash_ck.flash_attn_varlen_func(queries.tensor, cache.k, cache.v, *lengths, **options)


def _rows(page_table: Tensor, batch_idx: Tensor) -> Tensor:
    """A bad index gives a row of bad pages, which raises on the CPU and stays in bounds on a GPU."""
    rows = checks.axes("page_table", page_table, ("entries", "max_pages"))[0]
    checks.axes("cache_batch_idx", batch_idx, ("batch",))
    checks.tensor("cache_batch_idx", batch_idx, checks.INDEX, page_table.device)
    if rows == 0:
        raise ValueError("page_table must have a row for cache_batch_idx to choose, but it has none")
    safe = batch_idx.clamp(0, rows - 1)
    return page_table[safe].masked_fill((safe != batch_idx)[:, None], -1)


def _capacity(cache: Cache) -> int:
    if cache.page_table is None:
        return checks.axes("k_cache", cache.k, DENSE)[1]
    pages = checks.axes("page_table", cache.page_table, ("batch", "max_pages"))[1]
    return pages * checks.axes("k_cache", cache.k, PAGED)[1]


def _ends(cache: Cache, batch: int) -> Tensor:
    """Where each sequence ends before the append."""
    capacity = _capacity(cache)
    if isinstance(cache.seqlens, Tensor):
        checks.shaped("cache_seqlens", cache.seqlens, checks.INDEX, cache.k.device, (batch,))
        return cache.seqlens
    length = capacity if cache.seqlens is None else checks.integer("cache_seqlens", cache.seqlens)
    if not 0 <= length <= capacity:
        raise ValueError(f"cache_seqlens must be from 0 to {capacity} (the capacity), got {length}")
    return torch.full((batch,), length, dtype=torch.int32, device=cache.k.device)


def _live_keys(q: Tensor, cache: Cache, new: Append) -> Tensor:
    batch = checks.axes("q", q, DENSE)[0]
    lengths = _ends(cache, batch)
    if new.k is not None:
        lengths = lengths + checks.axes("k", new.k, DENSE)[1]
    if cache.leftpad is not None:
        checks.shaped("cache_leftpad", cache.leftpad, checks.INDEX, lengths.device, (batch,))
        lengths = lengths - cache.leftpad
    return lengths
