"""The limits of a call, as docs/api.md states them. Those that the kernels set are in params.h."""

from flash_ck import _C

NARROW_HEAD_DIM = _C.NARROW_HEAD_DIM
MAX_HEAD_DIM = 512
MAX_FORWARD_HEAD_DIM = 576  # of q and k, in a call that has no backward pass
MAX_SPLITS, MAX_TOKENS, MAX_SEQUENCE_HEADS = _C.MAX_SPLITS, _C.MAX_TOKENS, _C.MAX_SEQUENCE_HEADS
MAX_DIAGONAL = 2**30
MAX_SCALE = 2.0**100  # which leaves a product of q and k 27 bits of fp32's range

CELL_BYTES = 16  # the kernels' rows are whole cells

# A row of DeepSeek V3.2's fp8 cache: its e4m3 values, an fp32 scale for each group of them, and bf16 rotary columns.
SCALED_VALUE_DIM, SCALED_GROUP, SCALED_HEAD_DIM, SCALED_ROW_BYTES = 512, 128, 576, 656


def padded_dim(dim: int, itemsize: int) -> int:
    cell = max(CELL_BYTES // itemsize, 8)
    return -(-dim // cell) * cell
