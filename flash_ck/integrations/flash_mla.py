"""FlashMLA's decoding and sparse prefill functions, with its parameters, its cache layout and its LSE.

That LSE leaves the sink out, and is +inf for a query that sees no key.
"""

import math
from typing import Any

import torch
from torch import Tensor

from flash_ck import checks
from flash_ck.call import DENSE, PAGED, VARLEN, Request
from flash_ck.integrations import _constants
from flash_ck.interface import inference
from flash_ck.limits import MAX_HEAD_DIM, SCALED_HEAD_DIM, SCALED_ROW_BYTES, SCALED_VALUE_DIM

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


class FlashMLASchedMeta:
    """It holds nothing: the kernels schedule their work from the lengths. So one serves any calls."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | None,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives out, and an LSE of (batch, heads, seqlen_q).

    Args:
        q: (batch, seqlen_q, heads, head_dim).
        k_cache: (pages, page_size, kv_heads, head_dim). The values are its first `head_dim_v` columns.
        block_table, cache_seqlens: As for `flash_attn_with_kvcache`. With `indices` they are not read.
        is_fp8_kvcache: With `indices`: the cache has DeepSeek V3.2's rows of 656 bytes.
        indices: (batch, seqlen_q, topk): slots, as page * page_size + offset. One outside the cache is skipped.
        attn_sink: fp32, (heads,): one more logit in the softmax's denominator. It costs a pass over the output.
        topk_length: (batch,): how many of each list's indices count.
    """
    _refuse("", num_splits=num_splits, extra_k_cache=extra_k_cache)
    _refuse("", extra_indices_in_kvcache=extra_indices_in_kvcache, extra_topk_length=extra_topk_length)
    batch = checks.axes("q", q, DENSE)[0]
    checks.axes("k_cache", k_cache, PAGED)
    if indices is None:
        _refuse(" without indices", topk_length=topk_length, is_fp8_kvcache=is_fp8_kvcache or None)
        checks.axes("block_table", block_table, ("batch", "max_pages"))
        checks.axes("cache_seqlens", cache_seqlens, ("batch",))
    else:
        _refuse(" with indices", causal=causal or None)
        if is_fp8_kvcache:
            k_cache = _as_scaled_rows(q, k_cache, head_dim_v)
        (k_cache, block_table), cache_seqlens = _by_slot(k_cache, batch), None
        indices = _cut(indices, topk_length, q)
    request = Request(
        "kvcache", q, k_cache, _values("head_dim_v", k_cache, head_dim_v), softmax_scale, causal, None, 0.0, None,
        block_table=block_table, seqused_k=cache_seqlens, indices=indices, scaled_rows=bool(is_fp8_kvcache),
    )  # fmt: skip
    return _attend(request, attn_sink)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives out, each query's largest score and its LSE. The last two are (seqlen_q, heads), in natural units.

    Args:
        q: (seqlen_q, heads, head_dim).
        kv: (seqlen_k, 1, head_dim). The values are its first `d_v` columns.
        indices: (seqlen_q, 1, topk). One outside `kv` is skipped.
        attn_sink: As for `flash_mla_with_kvcache`.
        topk_length: (seqlen_q,): how many of each list's indices count.
    """
    queries = checks.axes("q", q, VARLEN)[0]
    if checks.axes("kv", kv, VARLEN)[1] != 1:
        raise ValueError(f"kv must have one head, got {kv.shape[1]}")
    q, kv = q[:, None], kv.expand(queries, -1, -1, -1)  # each query is a request that decodes
    request = Request(
        "kvcache", q, kv, _values("d_v", kv, d_v), sm_scale, False, None, 0.0, None,
        indices=_cut(indices, topk_length, q), max_logits=True,
    )  # fmt: skip
    out, planes = _attend(request, attn_sink)
    return out[:, 0], planes[2, ..., 0], planes[0, ..., 0]


def _refuse(where: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} must not be set{where}: flash_ck does not serve it")


def _values(name: str, keys: Tensor, columns: int) -> Tensor:
    if not 0 < (columns := checks.integer(name, columns)) <= (most := min(keys.shape[-1], MAX_HEAD_DIM)):
        raise ValueError(f"{name} must be from 1 to {most}, got {columns}")
    return keys[..., :columns]


def _as_scaled_rows(q: Tensor, cache: Tensor, value_dim: int) -> Tensor:
    checks.tensor("k_cache", cache, (torch.float8_e4m3fn, torch.uint8, torch.int8), q.device)
    if cache.shape[-1] != SCALED_ROW_BYTES:
        layout = f"DeepSeek V3.2's rows of {SCALED_ROW_BYTES} bytes, the one fp8 layout that flash_ck reads"
        raise ValueError(f"k_cache must have {layout}, got {cache.shape[-1]}")
    checks.shaped("q", q, (torch.bfloat16,), q.device, (*q.shape[:-1], SCALED_HEAD_DIM))
    if value_dim != SCALED_VALUE_DIM:
        raise ValueError(f"head_dim_v must be {SCALED_VALUE_DIM} with is_fp8_kvcache, got {value_dim}")
    return cache.view(torch.float8_e4m3fn)


def _by_slot(cache: Tensor, batch: int) -> tuple[Tensor, Tensor | None]:
    """A cache, and its block table if it needs one, in which every request's positions are the slots."""
    pages, page_size = cache.shape[:2]
    if cache.stride(0) == page_size * cache.stride(1):
        return cache.flatten(0, 1).expand(batch, -1, -1, -1), None
    return cache, _constants.arange(pages, cache.device).expand(batch, -1)


def _cut(indices: Tensor, topk_length: Tensor | None, q: Tensor) -> Tensor:
    topk = checks.axes("indices", indices, ("batch", "seqlen_q", "topk"))[2]
    if topk_length is None:
        return indices
    checks.shaped("indices", indices, checks.INDEX, q.device, (*q.shape[:2], topk))
    checks.shaped("topk_length", topk_length, checks.INDEX, q.device, q.shape[:1])
    return indices.masked_fill(_constants.arange(topk, q.device) >= topk_length[:, None, None], -1)


def _attend(request: Request, sink: Tensor | None) -> tuple[Tensor, Tensor]:
    """Gives out and the LSE, which `max_logits` stacks on its remainder and on the largest scores."""
    if sink is not None:
        checks.shaped("attn_sink", sink, checks.FP32, request.q.device, request.q.shape[2:3])
    out, planes = inference.on_cache(request, inference.NOTHING_NEW, False, True)
    assert planes is not None
    lse = planes[0] if request.max_logits else planes
    if sink is not None:  # from an LSE that held the sink, a heavy one could not be taken out again
        out.mul_((lse.mT - sink.detach()).sigmoid_().nan_to_num_(0.0).unsqueeze(-1))
    lse.nan_to_num_(math.nan, posinf=math.inf, neginf=math.inf)
    return out, planes
