"""What an op asks of a backend. Every argument has been checked by the time it gets here."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from flash_ck import _C
from flash_ck.call import Attention


def split_lse(q: Tensor, lse: Tensor) -> tuple[Tensor, Tensor | None]:
    """The LSE, and its remainder if the two are stacked."""
    return (lse[0], lse[1]) if lse.dim() == q.dim() else (lse, None)


def sink_weights(sink: Tensor, lse: Tensor) -> Tensor:
    """Its part of each query's softmax, from a stacked LSE. An infinite one marks a row with no weight to share."""
    return (sink[:, None] - lse[0].masked_fill(lse[0].isinf(), math.inf) - lse[1]).exp()


@_C.with_native_constructor
class Gradients(NamedTuple):
    """What the backward pass reads beside the problem, and the buffers that it fills."""

    out: Tensor
    lse: Tensor  # perhaps stacked on its remainder
    dout: Tensor
    dlse: Tensor | None
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None  # the shape and dtype of the bias
    delta: Tensor | None  # like one LSE: receives sum(dout * out) - dlse, and 0 at dead tokens
    deterministic: bool
    fine_delta: bool = False  # whether `delta` is to make up for the bits that a subnormal fp16 `out` lacks
    # If the mods ask for gradients: for each captured tensor None, or a contiguous buffer of its shape and dtype.
    dcaptured: Sequence[Tensor | None] = ()


class Tangents(NamedTuple):
    """Those of a JVP's inputs, shaped and typed like them, with None for zeros; and the buffers for its results'."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    bias: Tensor | None
    out: Tensor
    lse: Tensor  # like one LSE


@_C.with_native_constructor
class Append(NamedTuple):
    """New keys and values on their way into a cache, and the queries that are rotated with them."""

    k_cache: Tensor
    v_cache: Tensor
    k: Tensor  # (b, s_new, hk, d), or packed; divided by the descale when it is 16-bit and the cache is fp8
    v: Tensor | None  # None where v_cache is a view of k_cache
    cache_seqlens: Tensor | None  # None with slot_mapping
    cache_batch_idx: Tensor | None = None
    block_table: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_interleaved: bool = True
    q: Tensor | None = None  # what will attend: rotated with rotary_cos, and refused now if it would be then
    queries_advance: bool = False  # query t is rotated at cache_seqlens + t, and not at cache_seqlens
    cu_seqlens_q: Tensor | None = None  # of a packed q
    cu_seqlens_k_new: Tensor | None = None  # of a packed k and v
    rotary_seqlens: Tensor | None = None  # takes the place of cache_seqlens in the rotation
    # For each token of a packed k and v, its slot, counted through all the pages. One that is out of range is dropped.
    # Nothing is rotated, and the descales are those of one sequence.
    slot_mapping: Tensor | None = None
    ends: Tensor | None = None  # with cu_seqlens_k_new: contiguous int32 (b,), which receives where each sequence ends


class Backend(Protocol):
    """Each method writes every element of the outputs that it is handed, whatever their strides."""

    def forward(self, call: Attention, out: Tensor, lse: Tensor | None, random_bytes: Tensor | None) -> None:
        """An `lse` with one more axis is stacked on its remainder: what it lost in rounding, and 0 where it is -inf.
        With `call.max_logits`, a third plane receives those.

        `random_bytes` is uint8, (b, h, sq, sk) or (h, tq, max_seqlen_k): dropout's draws, 0 at dead tokens.
        """

    def backward(self, call: Attention, gradients: Gradients) -> None: ...

    def jvp(self, call: Attention, out: Tensor, lse: Tensor, tangents: Tangents) -> None:
        """`forward`, and the tangents of its results."""

    def append(self, call: Append, rotated_q: Tensor | None) -> None: ...

    def combine(self, out_partial: Tensor, lse_partial: Tensor, out: Tensor, lse: Tensor) -> None:
        """(n, b, sq, h, dv) and (n, b, h, sq) into (b, sq, h, dv) and (b, h, sq)."""

    def sink_gradient(self, sink: Tensor, lse: Tensor, delta: Tensor, dsink: Tensor) -> None:
        """`lse` is stacked on its remainder, and `delta` is the backward pass's."""

    def block_table(self, lists: Sequence[tuple[Tensor, Tensor]], table: Tensor) -> None:
        """Counts (b, h, rows) and indices (b, h, rows, n) into contiguous bytes (b, h, rows, columns).

        A block gets the number, from 1, of the last list that names it, or 0. An index out of range is ignored.
        """
