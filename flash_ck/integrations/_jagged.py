"""Jagged nested tensors as varlen calls. Their lengths stay on the device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flash_ck import flash_attn_varlen_func


def check(query: Any, key: Any, value: Any) -> int:
    """Returns their jagged axis."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if getattr(x, "layout", None) != torch.jagged:
            raise TypeError(f"{name} must be a nested tensor of layout torch.jagged if any input is nested")
        if x.dim() != query.dim() or x._ragged_idx != query._ragged_idx or x.shape[0] != query.shape[0]:
            raise ValueError(f"{name} must have the batch size and axes of query, {query.shape}, got {x.shape}")
    axis = query._ragged_idx
    over_tokens = axis == query.dim() - 2 and query.dim() <= 4
    if not (over_tokens or (axis == 1 and query.dim() > 3)):
        raise ValueError(f"query must have shape (batch, heads, jagged seqlen, head_dim), got {query.shape}")
    _check_same_lengths("value", value, "key", key)
    if not over_tokens:
        _check_same_lengths("key", key, "query", query)
    return axis


def _check_same_lengths(name: str, x: Any, other_name: str, other: Any) -> None:
    """Tensors that were nested separately have offsets of their own. On a GPU, comparing those would sync."""
    axis = x._ragged_idx - 1
    same = x.values().shape[axis] == other.values().shape[axis] and (x.lengths() is None) == (other.lengths() is None)
    if same and x.is_cpu and other.is_cpu and not torch.compiler.is_compiling():
        same = x.offsets().equal(other.offsets()) and (x.lengths() is None or x.lengths().equal(other.lengths()))
    if not same:
        raise ValueError(f"{name} must have the offsets and lengths of {other_name}")


def _sequences(x: Any, tokens: int, has_holes: bool) -> tuple[Tensor, Tensor | None, int]:
    """cu_seqlens, seqused and max_seqlen. The last only guides tuning, so the mean will do if it is not known."""
    offsets, lengths, longest = x.offsets(), x.lengths(), x._maybe_max_seqlen
    if longest is None:
        longest = (tokens + x.shape[0] - 1) // max(x.shape[0], 1)
    if has_holes:  # an empty sequence takes in the tokens before the first
        offsets, lengths = F.pad(offsets, (1, 0)), None if lengths is None else F.pad(lengths, (1, 0))
    return offsets, lengths, longest


def attend(
    query: Any, key: Any, q: Tensor, k: Tensor, v: Tensor, dropout_p: float, is_causal: bool, scale: float | None
) -> Tensor:
    """On the values of `query`, `key` and the value, as (1, tokens, heads, head_dim). The result lacks the 1."""
    q, k, v = q.squeeze(0), k.squeeze(0), v.squeeze(0)
    has_holes = query.lengths() is not None or key.lengths() is not None
    cu_seqlens_q, seqused_q, max_seqlen_q = _sequences(query, q.shape[0], has_holes)
    cu_seqlens_k, seqused_k, max_seqlen_k = _sequences(key, k.shape[0], has_holes)
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return flash_attn_varlen_func(
        q, k, v, *lengths, dropout_p, scale, is_causal, diagonal="top_left", seqused_q=seqused_q, seqused_k=seqused_k
    )


def nested_like(query: Any, values: Tensor) -> Tensor:
    """With the query's own offsets, so that the two can be added."""
    extremes = (query._maybe_min_seqlen, query._maybe_max_seqlen)
    return torch.nested.nested_tensor_from_jagged(
        values, query.offsets(), query.lengths(), query._ragged_idx, *extremes
    )
