"""PyTorch's `scaled_dot_product_attention`: a function in its image, and flash_ck as its flash backend."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import attention
from torch.nn.attention.bias import CausalBias, CausalVariant

from flash_ck import flash_attn_func
from flash_ck.integrations import _jagged
from flash_ck.integrations._aten import Override
from flash_ck.integrations._layout import laid_out_like

__all__ = ["activate", "register", "scaled_dot_product_attention"]

_NAME = "CK"


def register() -> None:
    """Makes "CK" known to `torch.nn.attention.activate_flash_attention_impl`."""
    if not hasattr(attention, "restore_flash_attention_impl"):
        raise RuntimeError(
            f"replacing PyTorch's flash backend needs torch 2.11 or later, and this is {torch.__version__}; "
            "call flash_ck.integrations.sdpa.scaled_dot_product_attention instead"
        )
    attention.register_flash_attention_impl(_NAME, register_fn=Override)


def activate() -> None:
    """Serves what it can of the GPU calls that PyTorch gives its flash backend, until that backend is restored.

    Of the memory-efficient backend's calls, it serves those in fp32 or with head dims above 256, without dropout.
    """
    register()
    attention.activate_flash_attention_impl(_NAME)


def _as_four_axes(x: Tensor, batch: tuple[int, ...], may_broadcast: bool = False) -> Tensor:
    """(..., heads, rows, columns) with one axis for the batch."""
    x = x[(None,) * (len(batch) + 3 - x.dim())]
    if len(batch) > 1 and may_broadcast and all(size == 1 for size in x.shape[:-3]):
        return x.flatten(0, -4)
    return x if len(batch) == 1 and may_broadcast else x.expand(*batch, -1, -1, -1).flatten(0, -4)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[1] == heads:
        return x
    return x.expand(-1, heads, -1, -1) if x.shape[1] == 1 else x.repeat_interleave(heads // x.shape[1], dim=1)


def _with_tokens_first(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Our axes, with heads broadcast as far as GQA does not see to that."""
    heads = max(q.shape[1], k.shape[1], v.shape[1])
    for name, x in (("query", q), ("key", k), ("value", v)):
        grouped = enable_gqa and name != "query" and x.shape[1] > 0 and heads % x.shape[1] == 0
        if not (grouped or x.shape[1] == heads or x.shape[1] == 1):
            raise ValueError(f"{name} must have 1 or {heads} heads, or with enable_gqa a divisor, got {x.shape[1]}")
    if k.shape[1] != v.shape[1]:
        k, v = _with_heads(k, heads), _with_heads(v, heads)
    return _with_heads(q, heads).transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _with_a_head_and_a_column(x: Tensor) -> Tensor:
    """Of zeros, where it has none."""
    for axis in (1, 3):
        if x.shape[axis] == 0:
            x = x.sum(axis, keepdim=True)
    return x


def _on_nested(inputs: tuple[Tensor, ...], attn_mask: Tensor | None, enable_gqa: bool, **options: Any) -> Tensor:
    query, key, _ = inputs
    axis = _jagged.check(*inputs)
    if attn_mask is not None:
        raise ValueError("attn_mask must be None with nested tensors")
    q, k, v = (x.values() for x in inputs)
    if axis < query.dim() - 2:  # what is jagged is a second batch axis
        return _jagged.nested_like(query, scaled_dot_product_attention(q, k, v, enable_gqa=enable_gqa, **options))
    by_token = _with_tokens_first(_as_four_axes(q, (1,)), _as_four_axes(k, (1,)), _as_four_axes(v, (1,)), enable_gqa)
    out = _jagged.attend(query, key, *by_token, **options).transpose(0, 1)
    return _jagged.nested_like(query, laid_out_like(q, out if q.dim() == 3 else out.squeeze(0)))


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on (..., heads, seqlen, head_dim).

    `is_causal` is top-left, and combines with `attn_mask`. A bool mask is true where visible; a float mask is added to
    the scores, and is differentiable. The output is laid out as `query` is. Jagged nested tensors take no mask.
    """
    inputs = {"query": query, "key": key, "value": value}
    for name, x in inputs.items():
        if not isinstance(x, Tensor) or x.is_nested or x.dim() < 2:
            if not (isinstance(x, Tensor) and x.is_nested):
                raise TypeError(f"{name} must be a tensor of 2 axes or more")
            options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
            return _on_nested((query, key, value), attn_mask, enable_gqa, **options)
    axes = max(query.dim(), key.dim(), value.dim())
    batch = tuple(torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])) or (1,)
    q, k, v = (_as_four_axes(x, batch) for x in inputs.values())

    bias, diagonal = None, "top_left"
    if isinstance(attn_mask, CausalBias):
        if is_causal:
            raise ValueError("is_causal must be False when attn_mask is a CausalBias")
        diagonal = "bottom_right" if attn_mask.variant == CausalVariant.LOWER_RIGHT else diagonal
        attn_mask, is_causal = None, True
    if attn_mask is not None:
        if not (attn_mask.is_floating_point() or attn_mask.dtype == torch.bool):
            raise TypeError(f"attn_mask must be bool or float, got {attn_mask.dtype}")
        attn_mask = _as_four_axes(attn_mask, batch, may_broadcast=True)
        if attn_mask.is_floating_point():
            bias, attn_mask = attn_mask, None

    heads, value_dim = q.shape[1], v.shape[3]
    if padded := (heads == 0 or q.shape[3] == 0 or value_dim == 0):
        q, k, v = map(_with_a_head_and_a_column, (q, k, v))
    q, k, v = _with_tokens_first(q, k, v, enable_gqa)
    out = flash_attn_func(q, k, v, dropout_p, scale, is_causal, diagonal=diagonal, bias=bias, attn_mask=attn_mask)
    if padded:
        out = out[:, :, : None if heads else 0, :value_dim]
    out = out.transpose(1, 2).unflatten(0, batch)[(0,) * max(4 - axes, 0)]
    return out if padded else laid_out_like(query, out)
