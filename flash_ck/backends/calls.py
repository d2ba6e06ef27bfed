"""What an op asks of a backend. Every argument has been checked by the time it gets here."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class Attention(NamedTuple):
    """One attention problem: dense, varlen, cached or paged.

    q is (b, sq, h, d), or (tq, h, d) with `cu_seqlens_q`. k and v are (b, sk, hk, d); or (tk, hk, d) with
    `cu_seqlens_k`; or (pages, page, hk, d) with `block_table`. Any tensor may have any strides and alignment, and
    index tensors may be int32 or int64.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    # Key j is visible to query i when i + o - window_left <= j <= i + o + window_right. -1 opens a side.
    window_left: int = -1
    window_right: int = -1
    diagonal: int | None = None  # o; None is each sequence's own sk - sq
    softcap: float = 0.0
    dropout_p: float = 0.0
    max_seqlen_q: int = 0  # varlen only: a hint for tuning
    max_seqlen_k: int = 0  # a hint for tuning; 0 when there is none
    num_splits: int = 1  # 0 lets the backend choose
    appended: int = 0  # added to every entry of seqused_k
    mods: str = ""  # the traced score_mod and mask_mod; empty when there is neither
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None  # with block_table, only its differences count
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None  # where the live keys end, left padding included
    leftpad_k: Tensor | None = None  # where they begin: key 0 is this slot
    cache_batch_idx: Tensor | None = None
    block_table: Tensor | None = None
    rng_state: Tensor | None = None  # int64 (2,), present when dropout_p > 0
    alibi_slopes: Tensor | None = None  # fp32, (h,) or (b, h)
    bias: Tensor | None = None  # as many axes as (b, h, sq, sk) or (h, tq, max_seqlen_k), each that size or 1
    attn_mask: Tensor | None = None  # shaped like bias
    sink: Tensor | None = None  # (h,), fp32 or 16-bit
    q_descale: Tensor | None = None  # fp32, broadcasts to (b, hk)
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    captured: Sequence[Tensor] = ()  # the tensors that `mods` indexes

    @property
    def key_slots(self) -> int:
        """The keys that a batch entry has room for; with packed keys, all of them."""
        return self.k.shape[-3] * (1 if self.block_table is None else self.block_table.shape[1])

    @property
    def keep_threshold(self) -> int:
        """A score survives dropout when its random byte is at most this."""
        return math.floor(255 * (1 - self.dropout_p))


# An Attention is q, k and v, then these scalars, then its optional tensors, then `captured`.
SCALARS = slice(Attention._fields.index("scale"), Attention._fields.index("cu_seqlens_q"))


class Gradients(NamedTuple):
    """What the backward pass reads beside the problem, and the buffers that it fills."""

    out: Tensor
    lse: Tensor
    lse_remainder: Tensor | None
    dout: Tensor
    dlse: Tensor | None
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None  # the shape and dtype of the bias
    delta: Tensor  # fp32, shaped like lse: receives sum(dout * out) - dlse, and 0 at dead tokens
    deterministic: bool


class Append(NamedTuple):
    """New keys and values on their way into a cache, and the queries that are rotated with them."""

    k_cache: Tensor
    v_cache: Tensor
    k: Tensor  # (b, s_new, hk, d); divided by the descale when it is 16-bit and the cache is fp8
    v: Tensor
    cache_seqlens: Tensor
    cache_batch_idx: Tensor | None = None
    block_table: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_interleaved: bool = True
    q: Tensor | None = None  # what will attend: rotated with rotary_cos, and refused now if it would be then
    queries_advance: bool = False  # query t is rotated at cache_seqlens + t, and not at cache_seqlens


class Backend(Protocol):
    """Each method writes every element of the outputs that it is handed, whatever their strides."""

    def forward(
        self, call: Attention, out: Tensor, lse: Tensor, lse_remainder: Tensor | None, random_bytes: Tensor | None
    ) -> None:
        """`lse_remainder` has the LSE's strides. It is what that lost in rounding, and 0 where that is -inf.

        `random_bytes` is uint8, (b, h, sq, sk) or (h, tq, max_seqlen_k): dropout's draws, 0 at dead tokens.
        """

    def backward(self, call: Attention, gradients: Gradients) -> None: ...

    def append(self, call: Append, rotated_q: Tensor | None) -> None: ...

    def combine(self, out_partial: Tensor, lse_partial: Tensor, out: Tensor, lse: Tensor) -> None:
        """(n, b, sq, h, dv) and (n, b, h, sq) into (b, sq, h, dv) and (b, h, sq)."""
