"""The function that each attention layer calls."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flash_ck import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_ck.integrations._transformers import batching, packing, refusal
from flash_ck.integrations._transformers.lazy_mask import LazyMask
from flash_ck.integrations._transformers.pattern import Pattern
from flash_ck.limits import MAX_FORWARD_HEAD_DIM, MAX_HEAD_DIM

# A model passes on all of its own keywords, most of which are not about attention. These are, and cannot be honoured.
_REFUSED = ("output_attentions", "head_mask", "block_indices")


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | Tensor | None = None,
    max_length_k: int | Tensor | None = None,
    deterministic: bool | None = None,
    position_ids: Tensor | None = None,
    indices: Tensor | None = None,
    sinks: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """An `AttentionInterface` function. Heads come before tokens in its inputs, and after them in its output."""
    for name in _REFUSED:
        if name in kwargs and kwargs[name] is not None and kwargs[name] is not False:
            raise refusal(name)
    (batch, _, queries, head_dim), (_, _, keys, value_dim) = query.shape, value.shape
    if head_dim > MAX_FORWARD_HEAD_DIM or value_dim > MAX_HEAD_DIM:
        raise refusal(f"a head dim above {MAX_FORWARD_HEAD_DIM}, or above {MAX_HEAD_DIM} for the values")
    if kwargs.get("cache") is not None:
        if dropout or not _is_usual(attention_mask) or any(x is not None for x in (position_bias, indices, sinks)):
            raise refusal("continuous batching with dropout, or with a mask, bias or sinks that the model computes")
        kwargs |= {"cu_seq_lens_q": cu_seq_lens_q, "cu_seq_lens_k": cu_seq_lens_k}
        kwargs |= {"max_length_q": max_length_q, "max_length_k": max_length_k}
        options = {"softmax_scale": scaling, "softcap": softcap, "learnable_sink": s_aux}
        return batching.attention(module, query, key, value, kwargs, **options), None

    shape, bias = (batch, queries, keys), position_bias
    if isinstance(attention_mask, LazyMask) and (shared := _pattern_of_mask(attention_mask, shape)) is not None:
        pattern = shared
    elif attention_mask is None or attention_mask.dim() == 2:
        pattern = _pattern_of_layer(module, shape, attention_mask, is_causal, sliding_window)
    else:  # a tensor says everything
        whole = attention_mask[..., :keys] if attention_mask.dim() == 4 else attention_mask[:, None]
        pattern, position_ids = Pattern(shape), None
        if whole.is_floating_point():
            bias = whole if bias is None else whole + bias
        else:
            pattern.irregular = whole
    pattern, lengths = packing.separate(module, pattern, position_ids, cu_seq_lens_q, cu_seq_lens_k)
    if indices is not None and (dropout or not _are_few(indices, keys) or _trains(query, key, value, bias, s_aux)):
        pattern, indices = _with_only(indices, pattern), None

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    window, attn_mask, live_keys = pattern.window, pattern.attn_mask, pattern.live_keys
    if indices is not None:
        out, lse = flash_attn_with_kvcache(
            q, k, v, cache_seqlens=live_keys, softmax_scale=scaling, window_size=window, softcap=softcap or 0.0,
            return_lse=True, bias=bias, attn_mask=attn_mask, learnable_sink=s_aux, indices=_each_once(indices),
            mask_mod=packing.same_document(pattern, lengths),
        )  # fmt: skip
    elif lengths is not None and bias is None and attn_mask is None and live_keys is None:
        out, lse = _attend_packed(
            q, k, v, lengths, (max_length_q, max_length_k), dropout_p=dropout, softmax_scale=scaling,
            window_size=window, softcap=softcap, deterministic=bool(deterministic), learnable_sink=s_aux,
        )  # fmt: skip
    else:  # every layer of a decoding step comes this way, so it builds no dictionary of options
        results = flash_attn_func(
            q, k, v, dropout, scaling, False, window, softcap or 0.0, None, bool(deterministic),
            return_lse=sinks is not None, seqused_k=live_keys, bias=bias, attn_mask=attn_mask, learnable_sink=s_aux,
            mask_mod=packing.same_document(pattern, lengths),
        )  # fmt: skip
        if sinks is None:
            return results, None
        out, lse = results
    if sinks is not None:  # (batch, heads, queries, 1): one more logit for each query
        out = (out * (lse.unsqueeze(-1) - sinks).sigmoid().transpose(1, 2)).to(out.dtype)
    return out, None


def _is_usual(mask: Tensor | None) -> bool:
    """Whether it says no more than a step's lengths do. Some releases of transformers make one there, and some none."""
    return mask is None or (isinstance(mask, LazyMask) and not mask.is_edited() and mask.pattern.irregular is None)


def _pattern_of_mask(mask: LazyMask, shape: tuple[int, int, int]) -> Pattern | None:
    """A mask's pattern, if that still describes the mask and these tensors."""
    pattern = mask.pattern
    if mask.is_edited():
        return None
    if pattern.shape == shape:
        return pattern
    if pattern.hides_nothing():  # eager attention is given no mask then
        return Pattern(shape)
    if pattern.shape[2] < shape[2]:
        raise refusal(f"a mask of {pattern.shape[2]} keys in a layer that has {shape[2]}")
    return None


def _pattern_of_layer(
    module: torch.nn.Module,
    shape: tuple[int, int, int],
    padding: Tensor | None,
    is_causal: bool | None,
    sliding_window: int | None,
) -> Pattern:
    """For a model that leaves the band to its layers, as it does for flash_attn."""
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    reach = -1 if sliding_window is None else sliding_window - 1
    return Pattern(shape, (reach, 0 if causal else reach), padding=None if padding is None else padding[:, None, None])


def _are_few(indices: Tensor, keys: int) -> bool:
    """Whether the heads share lists that read fewer rows than a mask would, as when a long sequence decodes."""
    return indices.dim() == 3 and indices.shape[1] * indices.shape[2] < keys


def _trains(*inputs: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def _each_once(indices: Tensor) -> Tensor:
    """A model's lists are sets, and ours count a key as often as it is listed."""
    indices = indices.sort().values
    indices[..., 1:].masked_fill_(indices[..., 1:] == indices[..., :-1], -1)
    return indices


def _with_only(indices: Tensor, pattern: Pattern) -> Pattern:
    """Each query sees only the keys that it chose: (batch, [heads,] queries, k). An index out of range is no choice."""
    keys = pattern.shape[2]
    indices = indices.masked_fill((indices < 0) | (indices > keys), keys).long()
    indices = indices.unsqueeze(1) if indices.dim() == 3 else indices
    chosen = indices.new_zeros(*indices.shape[:-1], keys + 1, dtype=torch.bool).scatter_(-1, indices, True)[..., :keys]
    return replace(pattern, irregular=chosen if pattern.attn_mask is None else chosen & pattern.attn_mask)


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, lengths: packing.Lengths, longest: tuple[Any, Any], **options: Any
) -> tuple[Tensor, Tensor]:
    # The longest lengths only guide tuning, so a tensor is not worth waiting for.
    longest_q, longest_k = (n if isinstance(n, int) else x.shape[1] for n, x in zip(longest, (q, k), strict=True))
    tokens = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
    out, lse = flash_attn_varlen_func(*tokens, *lengths, longest_q, longest_k, return_lse=True, **options)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)
