"""PyTorch's `flex_attention`: a function in its image, which needs no torch.compile."""

from typing import Any

from torch import Tensor
from torch.nn.attention import flex_attention as pytorch

from flash_ck import checks, flash_attn_func
from flash_ck.integrations._layout import laid_out_like

__all__ = ["flex_attention"]

_LAYOUT = ("batch", "heads", "seqlen", "head_dim")


def _check_aux(return_aux: Any, return_lse: bool) -> None:
    if not hasattr(pytorch, "AuxRequest"):
        raise TypeError("return_aux needs torch 2.9 or later; pass return_lse=True")
    if not isinstance(return_aux, pytorch.AuxRequest):
        raise TypeError(f"return_aux must be FlexAttention's AuxRequest, got {type(return_aux).__name__}")
    if return_lse:
        raise ValueError("return_lse must be False when return_aux is given")


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: checks.Mod = None,
    block_mask: pytorch.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, on (batch, heads, seqlen, head_dim).

    The lists of `block_mask` count, as they do in compiled FlexAttention. `kernel_options` tunes PyTorch's kernels, and
    has no effect.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        if isinstance(x, Tensor) and x.is_nested:
            raise TypeError(f"{name} must not be nested")
        checks.axes(name, x, _LAYOUT)
    if return_aux is not None:
        _check_aux(return_aux, return_lse)
    batch, heads = query.shape[:2]
    if not enable_gqa and key.shape[1] != heads:
        raise ValueError(f"key must have query's {heads} heads, or with enable_gqa a divisor, got {key.shape[1]}")
    if batch != 1 and key.shape[0] == 1 and value.shape[0] == 1:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)

    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    with_lse = return_lse or (return_aux is not None and return_aux.lse)
    with_max = return_aux is not None and return_aux.max_scores
    wanted: dict[str, Any] = {"return_lse": with_lse, "return_max_logits": with_max}
    results = flash_attn_func(q, k, v, 0.0, scale, score_mod=score_mod, block_mask=block_mask, **wanted)
    out, *rows = results if with_lse or with_max else (results,)
    out = laid_out_like(query, out.transpose(1, 2))
    if return_aux is not None:
        return out, pytorch.AuxOutput(lse=rows[0] if with_lse else None, max_scores=rows[-1] if with_max else None)
    return (out, rows[0]) if return_lse else out
