"""A call of attention: as it was asked for, and as it is once it has been checked."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from flash_ck import _C, checks
from flash_ck.limits import (
    MAX_FORWARD_HEAD_DIM,
    MAX_HEAD_DIM,
    MAX_SPLITS,
    MAX_TOKENS,
    NARROW_HEAD_DIM,
    SCALED_ROW_BYTES,
    padded_dim,
)

DENSE = ("batch", "seqlen", "heads", "head_dim")
VARLEN = ("tokens", "heads", "head_dim")
PAGED = ("pages", "page_size", "heads", "head_dim")


@_C.with_native_constructor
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
    max_logits: bool = False  # whether the LSE is stacked on its remainder and on each query's largest score
    sm_margin: int = 0  # compute units to leave free
    attention_chunk: int = 0  # if not 0, j // attention_chunk must equal (i + o) // attention_chunk
    scaled_rows: bool = False  # k is DeepSeek V3.2's fp8 cache, as limits.py lays it out, and v its leading columns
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
    qv: Tensor | None = None  # shaped like the output: a second query, against v. q's and k's descales apply to it.
    indices: Tensor | None = None  # (b, sq, topk) or (tq, topk): each query's keys; one that is not live is skipped
    captured: Sequence[Tensor] = ()  # the tensors that `mods` indexes

    @property
    def keep_threshold(self) -> int:
        """A score survives dropout when its random byte is at most this."""
        return math.floor(255 * (1 - self.dropout_p))


# An Attention is q, k and v, then these scalars, then its optional tensors, then `captured`.
SCALARS = slice(Attention._fields.index("scale"), Attention._fields.index("cu_seqlens_q"))

# Exported programs name our ops' arguments, so those of the first release keep their places. Each later one, whether
# it is a field of `Attention` or an op's own, is added to the end of these, with the default that means "as before".
APPENDED: dict[str, Any] = {
    "with_remainder": False,
    "max_logits": False,
    "sm_margin": 0,
    "scaled_rows": False,
    "qv": None,
    "indices": None,
    "cu_seqlens_k_new": None,
    "rotary_seqlens": None,
    "attention_chunk": 0,
    "fine_delta": False,
}


@_C.with_native_constructor
class Request(NamedTuple):
    """A public function's arguments, unchecked. One that a call keeps as it is has its name in `Attention`."""

    function: Literal["dense", "varlen", "kvcache", "unified"]
    q: Tensor
    k: Tensor
    v: Tensor
    softmax_scale: float | None
    causal: bool
    window_size: checks.Window
    softcap: float | None
    alibi_slopes: Tensor | None
    dropout_p: float = 0.0
    diagonal: str | int = "bottom_right"
    num_splits: int = 0
    cu_seqlens_q: Any = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int | Tensor = 0
    max_seqlen_k: int | Tensor = 0
    seqused_q: Tensor | None = None
    seqused_k: Any = None
    leftpad_k: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    block_table: Tensor | None = None
    appended: int = 0
    bias: Tensor | None = None
    attn_mask: Tensor | None = None
    sink: Tensor | None = None
    q_descale: checks.Descale = None
    k_descale: checks.Descale = None
    v_descale: checks.Descale = None
    mods: str = ""
    captured: Sequence[Tensor] = ()
    max_logits: bool = False
    sm_margin: int = 0
    attention_chunk: int = 0
    scaled_rows: bool = False
    qv: Tensor | None = None
    indices: Tensor | None = None


Record = TypeVar("Record", Attention, Request)


def replaced(record: Record, **changes: Any) -> Record:
    """`_replace`, which torch 2.8 cannot compile."""
    fields: list[Any] = [changes.get(name, record[place]) for place, name in enumerate(type(record)._fields)]
    return type(record)(*fields)


def key_slots(call: Attention) -> int:
    """The keys that a batch entry has room for; with packed keys, all of them."""
    return call.k.shape[-3] * (1 if call.block_table is None else call.block_table.shape[1])


def check(request: Request, autocast: torch.dtype | None = None) -> Attention:
    """It has no seed for dropout yet.

    Its verdicts are remembered. So of a length it may ask only whether it equals another size: see verdicts.h.
    """
    q, k, v, qv, block_table = request.q, request.k, request.v, request.qv, request.block_table
    is_cache, is_varlen = request.function == "kvcache", request.function in ("varlen", "unified")
    is_packed = is_varlen or (is_cache and request.cu_seqlens_q is not None)
    k_name, v_name = ("k_cache", "v_cache") if is_cache else ("k", "v")
    if autocast is not None:
        if not is_cache and block_table is None:
            k, v = checks.cast(k, autocast), checks.cast(v, autocast)
        q, qv = checks.cast(q, cache_compute_dtype(k, autocast)), checks.cast(qv, cache_compute_dtype(k, autocast))

    layout = VARLEN if is_packed else DENSE
    kv_layout = PAGED if block_table is not None else VARLEN if is_varlen else DENSE
    q_shape, k_shape = checks.axes("q", q, layout), checks.axes(k_name, k, kv_layout)
    _check_shapes(q_shape, k_shape, checks.axes(v_name, v, kv_layout), k_name, v_name, request.scaled_rows)
    _check_dtypes(q, k, v, k_name, v_name)
    device, heads, keys = q.device, q_shape[-2], k_shape[1]
    depth = q_shape[-1] if qv is None else _check_qv(qv, q, v)
    if request.indices is not None:
        _check_indices(request.indices, q)

    batch = checks.sequence_count("cu_seqlens_q", request.cu_seqlens_q, device) if is_packed else q_shape[0]
    if is_varlen:
        if request.cu_seqlens_k is not None or block_table is None or request.seqused_k is None:
            checks.shaped("cu_seqlens_k", request.cu_seqlens_k, checks.INDEX, device, (batch + 1,))
    elif block_table is None and request.cache_batch_idx is None and k_shape[0] != batch:
        raise ValueError(f"{k_name} must have q's batch size, {batch}, got {k_shape[0]}")
    max_seqlen_q = checks.max_seqlen("max_seqlen_q", request.max_seqlen_q)
    max_seqlen_k = checks.max_seqlen("max_seqlen_k", request.max_seqlen_k)
    if block_table is not None:
        keys *= _check_paging(block_table, device, batch, k_shape, k_name)
    for name, index in (
        ("seqused_q", request.seqused_q),
        ("cache_seqlens" if is_cache else "seqused_k", request.seqused_k),
        ("cache_batch_idx", request.cache_batch_idx),
        ("cache_leftpad", request.leftpad_k),
    ):
        if index is not None:
            checks.shaped(name, index, checks.INDEX, device, (batch,))

    if (slopes := request.alibi_slopes) is not None:
        checks.tensor("alibi_slopes", slopes, checks.FP32, device)
        if slopes.shape != ((heads,) if slopes.dim() == 1 else (batch, heads)):
            raise ValueError(
                f"alibi_slopes must have shape ({heads},) or ({batch}, {heads}), got {tuple(slopes.shape)}"
            )
    floats = checks.FLOAT_OR_DOUBLE if q.dtype == torch.float64 else checks.FLOAT
    scores = (heads, q_shape[0], max_seqlen_k if is_varlen else keys) if is_packed else (batch, heads, q_shape[1], keys)
    bias = checks.per_score("bias", request.bias, floats, device, scores)
    attn_mask = checks.per_score("attn_mask", request.attn_mask, checks.MASK, device, scores)
    if request.sink is not None:
        sink_name = "sinks" if request.function == "unified" else "learnable_sink"
        checks.shaped(sink_name, request.sink, floats, device, (heads,))
    q_descale = checks.descale("q_descale", request.q_descale, device, (batch, k_shape[-2]))
    k_descale = checks.descale("k_descale", request.k_descale, device, (batch, k_shape[-2]))
    v_descale = checks.descale("v_descale", request.v_descale, device, (batch, k_shape[-2]))

    number = checks.real if q.dtype == torch.float64 else checks.factor
    scale = depth**-0.5 if request.softmax_scale is None else number("softmax_scale", request.softmax_scale)
    softcap = checks.softcap(request.softcap, scale) if request.softcap else 0.0
    left, right = checks.window(request.window_size)
    right = 0 if request.causal else right
    if not 0 <= (chunk := checks.integer("attention_chunk", request.attention_chunk)) <= MAX_TOKENS:
        raise ValueError(f"attention_chunk must be at least 0 and below 2**30, got {chunk}")
    if chunk:  # the band spares the mask most of its tiles
        left, right = (chunk - 1 if side < 0 else min(side, chunk - 1) for side in (left, right))
    diagonal = checks.diagonal(request.diagonal)
    num_splits = checks.integer("num_splits", request.num_splits)
    if not 0 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits must be from 0 to {MAX_SPLITS}, got {num_splits}")
    if not 0 <= (sm_margin := checks.integer("sm_margin", request.sm_margin)) < 2**31:
        raise ValueError(f"sm_margin must be at least 0 and below 2**31, got {sm_margin}")
    if dropout_p := checks.real("dropout_p", request.dropout_p):
        _check_dropout(dropout_p, k, block_table, num_splits)

    return Attention(
        q, k, v, scale=scale, softcap=softcap, dropout_p=dropout_p, num_splits=1 if dropout_p else num_splits,
        window_left=left, window_right=right, diagonal=diagonal, attention_chunk=chunk,
        cu_seqlens_q=request.cu_seqlens_q, cu_seqlens_k=request.cu_seqlens_k,
        max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, seqused_q=request.seqused_q, seqused_k=request.seqused_k,
        leftpad_k=request.leftpad_k, cache_batch_idx=request.cache_batch_idx, block_table=block_table,
        appended=request.appended, alibi_slopes=slopes, bias=bias, attn_mask=attn_mask, sink=request.sink,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, mods=request.mods, captured=request.captured,
        max_logits=bool(request.max_logits), sm_margin=sm_margin, scaled_rows=request.scaled_rows,
        qv=qv, indices=request.indices,
    )  # fmt: skip


def cache_compute_dtype(cache: Any, autocast_dtype: torch.dtype) -> torch.dtype:
    """A cache is never cast, so under autocast the other inputs follow it."""
    return cache.dtype if isinstance(cache, Tensor) and cache.dtype in checks.FLOAT else autocast_dtype


def _check_shapes(q: torch.Size, k: torch.Size, v: torch.Size, k_name: str, v_name: str, scaled_rows: bool) -> None:
    head_dim, heads, kv_heads = q[-1], q[-2], k[-2]
    if not 0 < head_dim <= MAX_FORWARD_HEAD_DIM:
        raise ValueError(f"q must have a head dim from 1 to {MAX_FORWARD_HEAD_DIM}, got {head_dim}")
    if k[-1] != (SCALED_ROW_BYTES if scaled_rows else head_dim):
        raise ValueError(f"{k_name} must have q's head dim, {head_dim}, got {k[-1]}")
    if not 0 < v[-1] <= MAX_HEAD_DIM:
        raise ValueError(f"{v_name} must have a head dim from 1 to {MAX_HEAD_DIM}, got {v[-1]}")
    if v[0] != k[0] or v[1] != k[1] or v[-2] != kv_heads:
        raise ValueError(f"{v_name} must have {k_name}'s shape, {tuple(k)}, but for the head dim, got {tuple(v)}")
    if heads == 0 or kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q's heads must be a positive multiple of {k_name}'s, got {heads} and {kv_heads}")


def _check_dtypes(q: Tensor, k: Tensor, v: Tensor, k_name: str, v_name: str) -> None:
    checks.tensor("q", q, (*(checks.FLOAT if q.is_cuda else checks.FLOAT_OR_DOUBLE), *checks.FP8), q.device)
    checks.tensor(k_name, k, (q.dtype,) if q.dtype in checks.FP8 else (q.dtype, *checks.FP8), q.device)
    checks.tensor(v_name, v, (k.dtype,), q.device)


def _check_qv(qv: Tensor, q: Tensor, v: Tensor) -> int:
    """Returns the columns that a score sums."""
    head_dim, value_dim = q.shape[-1], v.shape[-1]
    checks.shaped("qv", qv, (q.dtype,), q.device, (*q.shape[:-1], value_dim))
    if padded_dim(head_dim, v.dtype.itemsize) + padded_dim(value_dim, v.dtype.itemsize) > MAX_FORWARD_HEAD_DIM:
        limit = f"at most {MAX_FORWARD_HEAD_DIM}, each rounded up to a multiple of {padded_dim(1, v.dtype.itemsize)}"
        raise ValueError(f"qv and q must have head dims that add up to {limit}, got {value_dim} and {head_dim}")
    return head_dim + value_dim


def _check_indices(indices: Tensor, q: Tensor) -> None:
    checks.tensor("indices", indices, checks.INDEX, q.device)
    if indices.shape[:-1] != q.shape[:-2]:
        queries = ", ".join(str(size) for size in q.shape[:-2])
        raise ValueError(f"indices must have shape ({queries}, topk), got {tuple(indices.shape)}")


def check_backward(call: Attention) -> None:
    """The shapes that only the forward pass takes."""
    if call.qv is not None:
        raise ValueError("attention has no backward pass with qv")
    if (head_dim := call.q.shape[-1]) > MAX_HEAD_DIM:
        raise ValueError(f"q must have a head dim of at most {MAX_HEAD_DIM} for a backward pass, got {head_dim}")
    if (widest := max(head_dim, call.v.shape[-1])) > NARROW_HEAD_DIM and call.q.is_cuda and call.q.itemsize == 4:
        limit = f"head dims of at most {NARROW_HEAD_DIM} for flash_ck's backward pass in float32"
        raise ValueError(f"q and v must have {limit}, got {widest}")


def check_jvp(call: Attention, tangents: dict[str, Tensor | None]) -> None:
    refused = "flash_ck has no forward-mode derivative (jvp) of attention"
    if call.k.itemsize == 1:
        raise NotImplementedError(f"{refused} for k and v in {call.k.dtype}")
    if (widest := max(call.q.shape[-1], call.v.shape[-1])) > NARROW_HEAD_DIM:
        raise NotImplementedError(f"{refused} for head dims above {NARROW_HEAD_DIM}, got {widest}")
    for name in ("block_table", "q_descale", "k_descale", "v_descale", "qv", "indices"):
        if getattr(call, name) is not None:
            raise NotImplementedError(f"{refused} with {name}")
    for name, tangent in tangents.items():
        if tangent is None:
            continue
        if (primal := getattr(call, name)) is None:
            raise ValueError(f"d{name} must be None without {name}")
        if name == "bias":  # under vmap, only one of the two may be broadcast
            scores = (*checks.lse_shape(call.q), primal.shape[-1])
            checks.per_score("dbias", tangent, (primal.dtype,), primal.device, scores)
        else:
            checks.shaped(f"d{name}", tangent, (primal.dtype,), primal.device, primal.shape)


def _check_paging(block_table: Tensor, device: torch.device, batch: int, k_shape: torch.Size, k_name: str) -> int:
    """Returns the number of pages that a sequence may have."""
    checks.tensor("block_table", block_table, checks.INDEX, device)
    shape = block_table.shape
    if len(shape) != 2 or shape[0] != batch:
        raise ValueError(f"block_table must have shape ({batch}, max_pages), got {tuple(shape)}")
    if k_shape[1] == 0:
        raise ValueError(f"{k_name} must have a page size of at least 1, got shape {tuple(k_shape)}")
    return shape[1]


def _check_dropout(dropout_p: float, k: Tensor, block_table: Tensor | None, num_splits: int) -> None:
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {dropout_p}")
    if block_table is not None or k.dtype in checks.FP8 or num_splits > 1:
        raise ValueError(f"dropout_p must be 0 with block_table, fp8 inputs or num_splits above 1, got {dropout_p}")
