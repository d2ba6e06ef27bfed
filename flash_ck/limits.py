"""The limits of a call, as docs/api.md states them."""

MAX_HEAD_DIM = 256
MAX_SPLITS = 128
MAX_TOKENS = 2**30 - 1  # a position plus a diagonal's offset fits an int32
MAX_DIAGONAL = 2**30
MAX_SCALE = 2.0**100  # which leaves a product of q and k 27 bits of fp32's range
MAX_SEQUENCE_HEADS = 2**31 - 1  # batch x heads
