"""The cache call, in the two ways in which FlashAttention-3's takes more than flash_ck's."""

from typing import Any

from torch import Tensor

import flash_ck
from flash_ck import checks


def attend(*tensors: Any, page_table: Tensor | None, **options: Any) -> Any:
    """`tensors` are q, the caches, the new k and v, and the rotary tables."""
    if page_table is not None and options["cache_batch_idx"] is not None:
        page_table = _rows(page_table, options.pop("cache_batch_idx"))
    if tensors[5] is None:  # clients pass it whether or not anything is rotated
        del options["rotary_seqlens"]
    options["block_table"] = page_table
    return flash_ck.flash_attn_with_kvcache(*tensors, **options)


def _rows(page_table: Tensor, batch_idx: Tensor) -> Tensor:
    """A bad index gives a row of bad pages, which raises on the CPU and stays in bounds on a GPU."""
    rows = checks.axes("page_table", page_table, ("entries", "max_pages"))[0]
    checks.axes("cache_batch_idx", batch_idx, ("batch",))
    checks.tensor("cache_batch_idx", batch_idx, checks.INDEX, page_table.device)
    if rows == 0:
        raise ValueError("page_table must have a row for cache_batch_idx to choose, but it has none")
    safe = batch_idx.clamp(0, rows - 1)
    return page_table[safe].masked_fill((safe != batch_idx)[:, None], -1)
