"""The op that turns the lists of a `BlockMask` into a table."""

import torch
from torch import Tensor

from flash_ck import backends


def _allocate(counts: list[Tensor], indices: list[Tensor], columns: int) -> Tensor:
    return counts[0].new_empty((*counts[0].shape, columns), dtype=torch.uint8)


@torch.library.custom_op("flash_ck::block_table", mutates_args=())
def block_table(counts: list[Tensor], indices: list[Tensor], columns: int) -> Tensor:
    """See `Backend.block_table`."""
    shape = counts[0].shape
    shapes = [*(x.shape for x in counts), *(x.shape[:-1] for x in indices)]
    if not (len(shape) == 3 and len(counts) == len(indices) <= 2 and all(each == shape for each in shapes)):
        raise ValueError(f"counts and indices must be one or two lists for each (batch, head, row), got {shapes}")
    table = _allocate(counts, indices, columns)
    backends.select(table).block_table(list(zip(counts, indices, strict=True)), table)
    return table


block_table.register_fake(_allocate)
