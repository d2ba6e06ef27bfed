"""The limits of a call, as docs/api.md states them. Those that the kernels set are in params.h."""

from flash_ck import _C

MAX_HEAD_DIM = 256
MAX_SPLITS, MAX_TOKENS, MAX_SEQUENCE_HEADS = _C.MAX_SPLITS, _C.MAX_TOKENS, _C.MAX_SEQUENCE_HEADS
MAX_DIAGONAL = 2**30
MAX_SCALE = 2.0**100  # which leaves a product of q and k 27 bits of fp32's range
