"""PyTorch's `BlockMask` as a `mask_mod`, which looks each block up in a table that is made from the lists."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.attention.flex_attention import BlockMask

from flash_ck import checks
from flash_ck.call import DENSE
from flash_ck.ops.block_table import block_table

_PARTIAL, _FULL = 1, 2  # a hidden block is 0
_ENDLESS = 2**30  # FlexAttention gives this block size to a mask that fits any lengths


def _block_size(block_mask: BlockMask) -> tuple[int, int]:
    """It is compiled in, since a division by a constant is far cheaper."""
    size: Any = block_mask.BLOCK_SIZE
    if not (isinstance(size, (tuple, list)) and len(size) == 2):
        raise ValueError(f"block_mask.BLOCK_SIZE must be a pair, got {size!r}")
    queries, keys = (int(guard_scalar(checks.integer("block_mask.BLOCK_SIZE", x))) for x in size)
    if queries < 1 or keys < 1:
        raise ValueError(f"block_mask.BLOCK_SIZE must be positive, got {size!r}")
    return queries, keys


def _list(block_mask: BlockMask, prefix: str, rows: torch.Size, device: torch.device) -> tuple[Tensor, Tensor]:
    """Its counts and its indices, with axes for the batch and the heads."""
    counts_name, indices_name = f"{prefix}kv_num_blocks", f"{prefix}kv_indices"
    counts, indices = getattr(block_mask, counts_name), getattr(block_mask, indices_name)
    checks.shaped(f"block_mask.{counts_name}", counts, checks.INDEX, device, rows)
    checks.tensor(f"block_mask.{indices_name}", indices, checks.INDEX, device)
    if indices.shape[:-1] != rows:
        found = tuple(indices.shape)
        raise ValueError(f"block_mask.{indices_name} must have a list for each of {tuple(rows)}, got {found}")
    missing = (None,) * (3 - len(rows))
    return (counts[missing], indices[missing]) if missing else (counts, indices)


def _table(block_mask: BlockMask, batch: int, heads: int, rows: int, columns: int, device: torch.device) -> Tensor:
    """Made at every call, so it follows lists that change in place, also within a CUDA graph."""
    checks.tensor("block_mask.kv_num_blocks", block_mask.kv_num_blocks, checks.INDEX, device)
    shape = block_mask.kv_num_blocks.shape
    if not 1 <= len(shape) <= 3 or shape[-1] < rows:
        raise ValueError(f"block_mask.kv_num_blocks must have shape (batch, heads, {rows}), got {tuple(shape)}")
    prefixes = ("",) if block_mask.full_kv_num_blocks is None else ("", "full_")
    lists = [_list(block_mask, prefix, shape, device) for prefix in prefixes]
    table = block_table([counts for counts, _ in lists], [indices for _, indices in lists], columns)

    for axis, (name, wanted) in enumerate((("batch size", batch), ("heads", heads))):
        found = table.shape[axis]
        # An index is clamped, so an axis of 1 broadcasts. FlexAttention goes round any other that is too short.
        if found != 1 and found < wanted:
            if found == 0 or wanted % found:
                raise ValueError(f"block_mask's {name} must be q's, {wanted}, or a divisor of that, got {found}")
            table = table.index_select(axis, torch.arange(wanted, device=device) % found)
    return table


def as_mask_mod(block_mask: Any, mask_mod: checks.Mod, q: Any, k: Any) -> checks.Mod:
    """The function that shows what both `block_mask` and `mask_mod` show."""
    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be FlexAttention's BlockMask, got {type(block_mask).__name__}")
    for name, function in (("mask_mod", mask_mod), ("block_mask.mask_mod", block_mask.mask_mod)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    (batch, queries, heads, _), keys = checks.axes("q", q, DENSE), checks.axes("k", k, DENSE)[1]
    height, width = _block_size(block_mask)
    lengths, within_block = block_mask.seq_lengths, block_mask.mask_mod
    if not height == width == _ENDLESS and (lengths[0] != queries or lengths[1] != keys):
        raise ValueError(f"block_mask must be made for q's and k's lengths, {(queries, keys)}, got {tuple(lengths)}")
    rows, columns = (queries + height - 1) // height, (keys + width - 1) // width
    table = _table(block_mask, batch, heads, rows, columns, q.device)

    by_batch, by_head = table.shape[0] != 1, table.shape[1] != 1  # those that do not read an index share their lists

    def in_blocks(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        block = table[b if by_batch else 0, h if by_head else 0, q_idx // height, kv_idx // width]
        shown = True if within_block is None else within_block(b, h, q_idx, kv_idx)
        return torch.where(block == _PARTIAL, shown, block == _FULL)

    if mask_mod is None:
        return in_blocks
    # The first function may change its arguments in place.
    return lambda *indices: torch.where(in_blocks(*[x.clone() for x in indices]), mask_mod(*indices), False)
