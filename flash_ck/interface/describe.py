"""From the arguments of any public function to one checked `Attention`, and from that to the results."""

from typing import Any

import torch
from torch import Tensor

from flash_ck import autograd
from flash_ck.backends.calls import Attention
from flash_ck.interface import checks
from flash_ck.limits import MAX_HEAD_DIM, MAX_SPLITS
from flash_ck.ops.seed import draw_rng_state

DENSE = ("batch", "seqlen", "heads", "head_dim")
VARLEN = ("tokens", "heads", "head_dim")
PAGED = ("pages", "page_size", "heads", "head_dim")

# What describe takes for a varlen call: cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k.
Lengths = tuple[Tensor, Tensor | None, int | Tensor, int | Tensor]


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: checks.Window,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    diagonal: str | int,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    bias: Tensor | None,
    attn_mask: Tensor | None,
    sink: Tensor | None,
    score_mod: checks.Mod,
    mask_mod: checks.Mod,
    q_descale: checks.Descale,
    k_descale: checks.Descale,
    v_descale: checks.Descale,
    num_splits: int = 0,
    lengths: Lengths | None = None,
    block_table: Tensor | None = None,
    *,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    appended: int = 0,
    autocast: bool = True,
    names: tuple[str, str, str, str] = ("k", "v", "seqused_k", "learnable_sink"),
) -> Attention:
    """`names` are the caller's words for k, v, seqused_k and sink."""
    k_name, v_name, seqused_k_name, sink_name = names
    if autocast and (dtype := checks.autocast_dtype(q)) is not None:
        if k_name == "k" and block_table is None:
            k, v = checks.cast(k, dtype), checks.cast(v, dtype)
        q = checks.cast(q, cache_compute_dtype(k, dtype))

    layout = DENSE if lengths is None else VARLEN
    kv_layout = layout if block_table is None else PAGED
    q_shape, k_shape = checks.axes("q", q, layout), checks.axes(k_name, k, kv_layout)
    _check_shapes(q_shape, k_shape, checks.axes(v_name, v, kv_layout), k_name, v_name)
    device, dtype = q.device, q.dtype
    if not (dtype in checks.HALF and k.dtype == dtype and v.dtype == dtype and k.device == device == v.device):
        _check_dtypes(q, k, v, k_name, v_name)
    heads, keys = q_shape[-2], k_shape[1]

    cu_seqlens_q = cu_seqlens_k = None
    if lengths is None:
        batch, max_seqlen_q, max_seqlen_k = q_shape[0], 0, 0
        if block_table is None and cache_batch_idx is None and k_shape[0] != batch:
            raise ValueError(f"{k_name} must have q's batch size, {batch}, got {k_shape[0]}")
    else:
        cu_seqlens_q, cu_seqlens_k = lengths[:2]
        batch = checks.sequence_count("cu_seqlens_q", cu_seqlens_q, device)
        if cu_seqlens_k is not None or block_table is None or seqused_k is None:
            checks.shaped("cu_seqlens_k", cu_seqlens_k, checks.INDEX, device, (batch + 1,))
        max_seqlen_q = checks.max_seqlen("max_seqlen_q", lengths[2])
        max_seqlen_k = checks.max_seqlen("max_seqlen_k", lengths[3])

    if block_table is not None:
        keys *= _check_paging(block_table, device, batch, k_shape, k_name)
    if seqused_q is not None:
        checks.shaped("seqused_q", seqused_q, checks.INDEX, device, (batch,))
    if seqused_k is not None:
        checks.shaped(seqused_k_name, seqused_k, checks.INDEX, device, (batch,))
    if cache_batch_idx is not None:
        checks.shaped("cache_batch_idx", cache_batch_idx, checks.INDEX, device, (batch,))
    if cache_leftpad is not None:
        checks.shaped("cache_leftpad", cache_leftpad, checks.INDEX, device, (batch,))

    if alibi_slopes is not None:
        checks.tensor("alibi_slopes", alibi_slopes, checks.FP32, device)
        if alibi_slopes.shape != ((heads,) if alibi_slopes.dim() == 1 else (batch, heads)):
            shapes = f"({heads},) or ({batch}, {heads}), got {tuple(alibi_slopes.shape)}"
            raise ValueError(f"alibi_slopes must have shape {shapes}")
    if bias is not None or attn_mask is not None or sink is not None:
        floats = checks.FLOAT_OR_DOUBLE if dtype == torch.float64 else checks.FLOAT
        scores = (batch, heads, q_shape[1], keys) if lengths is None else (heads, q_shape[0], max_seqlen_k)
        if bias is not None:
            bias = checks.per_score("bias", bias, floats, device, scores)
        if attn_mask is not None:
            attn_mask = checks.per_score("attn_mask", attn_mask, checks.MASK, device, scores)
        if sink is not None:
            checks.shaped(sink_name, sink, floats, device, (heads,))
    descales: tuple[Tensor | None, ...] = (None, None, None)
    if q_descale is not None or k_descale is not None or v_descale is not None:
        given = (("q_descale", q_descale), ("k_descale", k_descale), ("v_descale", v_descale))
        descales = tuple(checks.descale(name, value, device, (batch, k_shape[-2])) for name, value in given)

    number = checks.real if dtype == torch.float64 else checks.factor
    scale = q_shape[-1] ** -0.5 if softmax_scale is None else number("softmax_scale", softmax_scale)
    softcap = checks.softcap(softcap, scale) if softcap else 0.0
    left, right = checks.window(window_size)
    offset = checks.diagonal(diagonal)
    num_splits = checks.integer("num_splits", num_splits)
    if not 0 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits must be from 0 to {MAX_SPLITS}, got {num_splits}")

    mods, captured = ("", []) if score_mod is None and mask_mod is None else _trace(score_mod, mask_mod, device)

    rng_state = None
    if dropout_p := checks.real("dropout_p", dropout_p):
        check_dropout(dropout_p, k, block_table, num_splits)
        rng_state, num_splits = draw_rng_state(q), 1

    return Attention(
        q, k, v, scale, left, 0 if causal else right, offset, softcap, dropout_p,
        max_seqlen_q, max_seqlen_k, num_splits, appended, mods,
        cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, cache_leftpad, cache_batch_idx, block_table,
        rng_state, alibi_slopes, bias, attn_mask, sink, descales[0], descales[1], descales[2], captured,
    )  # fmt: skip


def _trace(score_mod: checks.Mod, mask_mod: checks.Mod, device: torch.device) -> tuple[str, list[Tensor]]:
    from flash_ck.mods.trace import trace  # it brings in torch's compiler, which takes a second

    return trace(score_mod, mask_mod, device)


def cache_compute_dtype(cache: Any, autocast_dtype: torch.dtype) -> torch.dtype:
    """A cache is never cast, so under autocast the other inputs follow it."""
    return cache.dtype if isinstance(cache, Tensor) and cache.dtype in checks.FLOAT else autocast_dtype


def _check_shapes(q: torch.Size, k: torch.Size, v: torch.Size, k_name: str, v_name: str) -> None:
    head_dim, heads, kv_heads = q[-1], q[-2], k[-2]
    if not 0 < head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"q must have a head dim from 1 to {MAX_HEAD_DIM}, got {head_dim}")
    if k[-1] != head_dim:
        raise ValueError(f"{k_name} must have q's head dim, {head_dim}, got {k[-1]}")
    if not 0 < v[-1] <= MAX_HEAD_DIM:
        raise ValueError(f"{v_name} must have a head dim from 1 to {MAX_HEAD_DIM}, got {v[-1]}")
    if v[0] != k[0] or v[1] != k[1] or v[-2] != kv_heads:
        raise ValueError(f"{v_name} must have {k_name}'s shape, {tuple(k)}, but for the head dim, got {tuple(v)}")
    if heads == 0 or kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q's heads must be a positive multiple of {k_name}'s, got {heads} and {kv_heads}")


def _check_dtypes(q: Tensor, k: Tensor, v: Tensor, k_name: str, v_name: str) -> None:
    checks.tensor("q", q, (*(checks.HALF if q.is_cuda else checks.FLOAT_OR_DOUBLE), *checks.FP8), q.device)
    checks.tensor(k_name, k, (q.dtype,) if q.dtype in checks.FP8 else (q.dtype, *checks.FP8), q.device)
    checks.tensor(v_name, v, (k.dtype,), q.device)


def _check_paging(block_table: Tensor, device: torch.device, batch: int, k_shape: torch.Size, k_name: str) -> int:
    """Returns the number of pages that a sequence may have."""
    checks.tensor("block_table", block_table, checks.INDEX, device)
    shape = block_table.shape
    if len(shape) != 2 or shape[0] != batch:
        raise ValueError(f"block_table must have shape ({batch}, max_pages), got {tuple(shape)}")
    if k_shape[1] == 0:
        raise ValueError(f"{k_name} must have a page size of at least 1, got shape {tuple(k_shape)}")
    return shape[1]


def check_dropout(dropout_p: float, k: Tensor, block_table: Tensor | None, num_splits: int) -> None:
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {dropout_p}")
    if block_table is not None or k.dtype in checks.FP8 or num_splits > 1:
        raise ValueError(f"dropout_p must be 0 with block_table, fp8 inputs or num_splits above 1, got {dropout_p}")


def unpack(name: str, packed: Tensor, count: int, layout: tuple[str, ...]) -> tuple[Tensor, ...]:
    """A qkv or kv, cast if autocast is on, and then views of its `count` parts."""
    layout = (*layout[:-2], str(count), *layout[-2:])
    if (shape := checks.axes(name, packed, layout))[-3] != count:
        raise ValueError(f"{name} must have shape ({', '.join(layout)}), got {tuple(shape)}")
    if (dtype := checks.autocast_dtype(packed)) is not None:
        packed = checks.cast(packed, dtype)
    return packed, *packed.unbind(-3)


def results(
    call: Attention, deterministic: bool, return_attn_probs: bool, return_lse: bool, packed: Tensor | None = None
) -> Any:
    """What the dense and varlen functions return."""
    with_random_bytes = bool(return_attn_probs) and call.rng_state is not None
    out, lse, random_bytes = autograd.attend(call, bool(deterministic), with_random_bytes, packed)
    if return_attn_probs:
        return out, lse, out.new_empty(0, dtype=torch.uint8) if random_bytes is None else random_bytes
    return (out, lse) if return_lse else out
