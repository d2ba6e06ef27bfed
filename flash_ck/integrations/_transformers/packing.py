"""Documents that are packed into a row. A model hands its keywords to every layer, whichever tokens they describe."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_ck.integrations._transformers.pattern import OPEN, Pattern

Lengths = tuple[Tensor, Tensor]  # cu_seqlens of the queries and of the keys


def _is_cross_attention(module: torch.nn.Module, pattern: Pattern) -> bool:
    """transformers has no one mark for it, and two sequences may be equally long by chance."""
    return pattern.window[1] != 0 and bool(
        getattr(module, "is_cross_attention", False)
        or (getattr(module, "is_decoder", False) and not getattr(module, "is_causal", False))
        or "Cross" in type(module).__name__
    )


def _describes(position_ids: Any, module: torch.nn.Module, pattern: Pattern) -> bool:
    """Whether these are the positions of the queries and of the keys too."""
    batch, queries, keys = pattern.shape
    return (
        1 < queries == keys
        and isinstance(position_ids, Tensor)
        and position_ids.dim() == 2
        and position_ids.shape[0] in (1, batch)
        and position_ids.shape[1] == queries
        and not _is_cross_attention(module, pattern)
    )


def _if_they_fit(lengths: Lengths, pattern: Pattern) -> Lengths:
    """The lengths if they sum to the layer's tokens, or else its rows. The device chooses, by emptying the others."""
    batch, queries, keys = pattern.shape
    cu_seqlens_q, cu_seqlens_k = lengths
    fit = (cu_seqlens_q[-1] == batch * queries) & (cu_seqlens_k[-1] == batch * keys)
    rows = torch.arange(1, batch + 1, dtype=cu_seqlens_q.dtype, device=fit.device).masked_fill(fit, batch)
    return torch.cat((cu_seqlens_q * fit, rows * queries)), torch.cat((cu_seqlens_k * fit, rows * keys))


def separate(
    module: torch.nn.Module,
    pattern: Pattern,
    position_ids: Any,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
) -> tuple[Pattern, Lengths | None]:
    """A layer's pattern with its documents, and their lengths where those are known."""
    has_positions = _describes(position_ids, module, pattern)
    if cu_seqlens_q is None and cu_seqlens_k is None:
        pattern = pattern.packed_by(position_ids) if has_positions else pattern
        return pattern, None if pattern.cu_seqlens is None else (pattern.cu_seqlens, pattern.cu_seqlens)
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
    has_encoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    attends_to_the_text = has_positions or (pattern.window[1] == 0 and not has_encoder)
    lengths = cu_seqlens_q, cu_seqlens_k
    return pattern, lengths if attends_to_the_text else _if_they_fit(lengths, pattern)


def same_document(pattern: Pattern, lengths: Lengths | None) -> Callable[..., Tensor] | None:
    """The `mask_mod` that keeps documents apart where they cannot be attended one by one."""
    batch, queries, keys = pattern.shape
    if lengths is None:
        if pattern.documents is None:
            return None
        of_queries = of_keys = pattern.documents
    elif queries != keys and pattern.window != OPEN:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k cannot go with cached keys that need a mask or a bias")
    else:
        of_queries, of_keys = _documents(lengths[0], batch, queries), _documents(lengths[1], batch, keys)
    return lambda b, h, q_idx, kv_idx: of_queries[b, q_idx] == of_keys[b, kv_idx]


def _documents(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length, device=cu_seqlens.device).view(batch, length)
    return torch.searchsorted(cu_seqlens, tokens, right=True, out_int32=True)
