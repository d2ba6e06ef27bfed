"""The public functions' signatures. They are spelled out, since clients inspect them."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from flash_ck import checks
from flash_ck.call import DENSE, VARLEN, Request
from flash_ck.checks import Descale, Mod, Window
from flash_ck.interface import inference
from flash_ck.interface.dispatch import attend, traced, unpack, with_blocks

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask
else:
    BlockMask = Any  # its module takes a second to import


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    diagonal: str | int = "bottom_right",
    return_lse: bool = False,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    score_mod: Mod = None,
    mask_mod: Mod = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    num_splits: int = 0,
    block_mask: BlockMask | None = None,
    return_max_logits: bool = False,
    attention_chunk: int = 0,
    sm_margin: int = 0,
    qv: Tensor | None = None,
) -> Any:
    """Exact attention: softmax(softmax_scale * q k^T) v, in memory that is linear in the sequence.

    A score is scaled, capped, given its ALiBi and bias terms, modified and masked; softmax and dropout follow. A query
    that sees no key has an output of 0 and an LSE of -inf.

    Args:
        q: (batch, seqlen_q, heads, head_dim), with any strides.
        k: (batch, seqlen_k, kv_heads, head_dim). Query head n reads KV head n // (heads / kv_heads).
        v: (batch, seqlen_k, kv_heads, head_dim_v).
        dropout_p: The chance of dropping a probability. The seed is drawn from torch's generator.
        softmax_scale: By default, head_dim ** -0.5.
        causal: Sets the right side of the window to 0.
        window_size: Query i sees key j when i + o - left <= j <= i + o + right. -1 or None opens a side.
        softcap: If positive, a score x becomes softcap * tanh(x / softcap).
        alibi_slopes: fp32, (heads,) or (batch, heads). Adds -slope * |i + o - j|. It gets no gradient.
        deterministic: Makes every gradient repeat bit for bit.
        return_attn_probs: Returns (out, lse, S_dmask). S_dmask holds dropout's random bytes, and is empty without it.
        diagonal: o above: "bottom_right" (each sequence's seqlen_k - seqlen_q), "top_left" (0) or an integer.
        return_lse: Returns (out, lse). lse is fp32, (batch, heads, seqlen_q), and differentiable.
        seqused_q, seqused_k: (batch,): how many tokens of each sequence are live.
        bias: Added to the scores. Broadcasts to (batch, heads, seqlen_q, seqlen_k); differentiable.
        attn_mask: bool or integer, non-zero where visible. Broadcasts like `bias`.
        learnable_sink: (heads,): one more logit in the softmax's denominator; differentiable.
        score_mod: `(score, b, h, q_idx, kv_idx) -> score`, as in FlexAttention. It runs after the bias is added.
            The tensors that it captures get their gradients.
        mask_mod: `(b, h, q_idx, kv_idx) -> bool`: whether the key is visible.
        q_descale, k_descale, v_descale: fp32 factors that restore fp8 inputs; scalars or (batch, kv_heads).
        num_splits: How many ways the keys are split among workgroups; 0 chooses.
        block_mask: FlexAttention's `BlockMask`, made for these lengths.
        return_max_logits: Appends each query's largest visible score, shaped like the LSE. It has no gradient.
        attention_chunk: If not 0, query i sees key j only if (i + o) // attention_chunk == j // attention_chunk.
        sm_margin: How many compute units to leave free, as for communication. It affects speed alone.
        qv: Shaped like the output: a second query, whose product with v joins the score. The default scale is then
            (head_dim + head_dim_v) ** -0.5. Forward only.

    Returns:
        (batch, seqlen_q, heads, head_dim_v), in q's dtype; in bf16 when q is fp8.
    """
    if block_mask is not None:
        mask_mod = with_blocks(block_mask, mask_mod, q, k)
    mods, captured = traced(score_mod, mask_mod, q)
    request = Request(
        "dense", q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, diagonal, num_splits,
        seqused_q=seqused_q, seqused_k=seqused_k, bias=bias, attn_mask=attn_mask,
        sink=learnable_sink, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        mods=mods, captured=captured, max_logits=return_max_logits,
        attention_chunk=attention_chunk, sm_margin=sm_margin, qv=qv,
    )  # fmt: skip
    return attend(request, deterministic, return_attn_probs, return_lse)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    diagonal: str | int = "bottom_right",
    return_lse: bool = False,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    score_mod: Mod = None,
    mask_mod: Mod = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    return_max_logits: bool = False,
    attention_chunk: int = 0,
    sm_margin: int = 0,
) -> Any:
    """`flash_attn_func` with k and v stacked as (batch, seqlen_k, 2, kv_heads, head_dim)."""
    kv, k, v = unpack("kv", kv, 2, DENSE)
    mods, captured = traced(score_mod, mask_mod, q)
    request = Request(
        "dense", q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p,
        diagonal=diagonal, seqused_q=seqused_q, seqused_k=seqused_k, bias=bias, attn_mask=attn_mask,
        sink=learnable_sink, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        mods=mods, captured=captured, max_logits=return_max_logits,
        attention_chunk=attention_chunk, sm_margin=sm_margin,
    )  # fmt: skip
    return attend(request, deterministic, return_attn_probs, return_lse, kv)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    diagonal: str | int = "bottom_right",
    return_lse: bool = False,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    score_mod: Mod = None,
    mask_mod: Mod = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    return_max_logits: bool = False,
    attention_chunk: int = 0,
    sm_margin: int = 0,
) -> Any:
    """`flash_attn_func` with q, k and v stacked as (batch, seqlen, 3, heads, head_dim)."""
    qkv, q, k, v = unpack("qkv", qkv, 3, DENSE)
    mods, captured = traced(score_mod, mask_mod, q)
    request = Request(
        "dense", q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p,
        diagonal=diagonal, seqused_q=seqused_q, seqused_k=seqused_k, bias=bias, attn_mask=attn_mask,
        sink=learnable_sink, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        mods=mods, captured=captured, max_logits=return_max_logits,
        attention_chunk=attention_chunk, sm_margin=sm_margin,
    )  # fmt: skip
    return attend(request, deterministic, return_attn_probs, return_lse, qkv)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    diagonal: str | int = "bottom_right",
    return_lse: bool = False,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    score_mod: Mod = None,
    mask_mod: Mod = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    num_splits: int = 0,
    return_max_logits: bool = False,
    attention_chunk: int = 0,
    sm_margin: int = 0,
    qv: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on sequences laid end to end.

    The LSE is (heads, tokens_q). `bias`, `attn_mask` and S_dmask are (heads, tokens_q, max_seqlen_k), with keys counted
    within their sequence. `score_mod` and `mask_mod` get the sequence's number as b, and positions within it.

    Args:
        q: (tokens_q, heads, head_dim).
        k, v: (tokens_k, kv_heads, head_dim); with `block_table`, (pages, page_size, kv_heads, head_dim).
        cu_seqlens_q, cu_seqlens_k: int32 or int64, (batch + 1,): 0, then where each sequence ends.
        max_seqlen_q, max_seqlen_k: The longest lengths. They guide tuning, and never truncate a result.
        block_table: (batch, max_pages): key t of sequence n is in page block_table[n, t // page_size]. Forward only.
    """
    mods, captured = traced(score_mod, mask_mod, q)
    request = Request(
        "varlen", q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p,
        diagonal=diagonal, seqused_q=seqused_q, seqused_k=seqused_k, bias=bias, attn_mask=attn_mask,
        sink=learnable_sink, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        mods=mods, captured=captured, max_logits=return_max_logits,
        attention_chunk=attention_chunk, sm_margin=sm_margin,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k,
        num_splits=num_splits, block_table=block_table, qv=qv,
    )  # fmt: skip
    return attend(request, deterministic, return_attn_probs, return_lse)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    diagonal: str | int = "bottom_right",
    return_lse: bool = False,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    score_mod: Mod = None,
    mask_mod: Mod = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    return_max_logits: bool = False,
    attention_chunk: int = 0,
    sm_margin: int = 0,
) -> Any:
    """`flash_attn_varlen_func` with k and v stacked as (tokens_k, 2, kv_heads, head_dim)."""
    kv, k, v = unpack("kv", kv, 2, VARLEN)
    mods, captured = traced(score_mod, mask_mod, q)
    request = Request(
        "varlen", q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p,
        diagonal=diagonal, seqused_q=seqused_q, seqused_k=seqused_k, bias=bias, attn_mask=attn_mask,
        sink=learnable_sink, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        mods=mods, captured=captured, max_logits=return_max_logits,
        attention_chunk=attention_chunk, sm_margin=sm_margin,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k,
    )  # fmt: skip
    return attend(request, deterministic, return_attn_probs, return_lse, kv)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    diagonal: str | int = "bottom_right",
    return_lse: bool = False,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    score_mod: Mod = None,
    mask_mod: Mod = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    return_max_logits: bool = False,
    attention_chunk: int = 0,
    sm_margin: int = 0,
) -> Any:
    """`flash_attn_varlen_func` with q, k and v stacked as (tokens, 3, heads, head_dim)."""
    qkv, q, k, v = unpack("qkv", qkv, 3, VARLEN)
    mods, captured = traced(score_mod, mask_mod, q)
    request = Request(
        "varlen", q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p,
        diagonal=diagonal, seqused_q=seqused_q, seqused_k=seqused_k, bias=bias, attn_mask=attn_mask,
        sink=learnable_sink, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        mods=mods, captured=captured, max_logits=return_max_logits,
        attention_chunk=attention_chunk, sm_margin=sm_margin,
        cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, max_seqlen_q=max_seqlen, max_seqlen_k=max_seqlen,
    )  # fmt: skip
    return attend(request, deterministic, return_attn_probs, return_lse, qkv)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    diagonal: str | int = "bottom_right",
    return_lse: bool = False,
    seqused_q: Tensor | None = None,
    bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    score_mod: Mod = None,
    mask_mod: Mod = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    attention_chunk: int = 0,
    sm_margin: int = 0,
    qv: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
) -> Any:
    """Appends k and v to the cache in place, if they are given, and attends to it. See also `flash_attn_func`.

    Args:
        q: (batch, seqlen_q, heads, head_dim).
        k_cache, v_cache: (entries, capacity, kv_heads, head_dim); with `block_table`, (pages, page_size, ...).
        k, v: (batch, seqlen_new, kv_heads, head_dim). On their way into an fp8 cache they are divided by the descales.
            Where v_cache is a view of k_cache's leading columns, k alone is stored, and v may be None.
        rotary_cos, rotary_sin: (positions, rotary_dim / 2), in q's dtype, or in 16 bits if that is fp8. New key t is
            rotated at cache_seqlens + t. So is query t if the call is causal or windowed; otherwise every query is
            rotated at cache_seqlens.
        cache_seqlens: An int or (batch,): where each sequence ends before the append. None is the whole cache. It is
            never updated.
        cache_batch_idx: (batch,): the cache entry of each sequence.
        cache_leftpad: (batch,): the first live slot of each sequence, which is its key 0.
        block_table: (batch, max_pages): slot t of sequence n is in page block_table[n, t // page_size].
        rotary_interleaved: Whether channels pair as (2n, 2n + 1), or as (n, n + rotary_dim / 2).
        num_splits: 0 chooses. With 1, a sequence's result does not depend on the rest of the batch.
        return_softmax_lse, return_lse: Either returns (out, lse).
        bias, attn_mask: Broadcast to (batch, heads, seqlen_q, capacity).
        score_mod, mask_mod: q_idx counts from this call's first query, and kv_idx from the first live key.
        indices: (batch, seqlen_q, topk): the keys of each query, for all its heads, counted from the first live key.
            Any other value, such as -1, is skipped.
        cu_seqlens_q: (batch + 1,). Then q is (tokens, heads, head_dim), and the LSE, `bias`, `attn_mask`, `qv` and
            `indices` are packed likewise. `max_seqlen_q` guides tuning.
        cu_seqlens_k_new: (batch + 1,). Then k and v are (tokens_new, kv_heads, head_dim).
        rotary_seqlens: (batch,): takes the place of cache_seqlens in the rotation.
    """
    appended = 0 if k is None or cu_seqlens_k_new is not None else checks.axes("k", k, DENSE)[1]
    mods, captured = traced(score_mod, mask_mod, q)
    request = Request(
        "kvcache", q, k_cache, v_cache, softmax_scale, causal, window_size, softcap, alibi_slopes,
        diagonal=diagonal, seqused_q=seqused_q, seqused_k=cache_seqlens, bias=bias, attn_mask=attn_mask,
        sink=learnable_sink, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        mods=mods, captured=captured, num_splits=num_splits, block_table=block_table, leftpad_k=cache_leftpad,
        cache_batch_idx=cache_batch_idx, appended=appended,
        attention_chunk=attention_chunk, sm_margin=sm_margin, qv=qv, indices=indices,
        cu_seqlens_q=cu_seqlens_q, max_seqlen_q=0 if max_seqlen_q is None or cu_seqlens_q is None else max_seqlen_q,
    )  # fmt: skip
    with_lse = return_softmax_lse or return_lse
    new = (k, v, rotary_cos, rotary_sin, cu_seqlens_k_new, rotary_seqlens)
    out, lse = inference.on_cache(request, new, rotary_interleaved, with_lse)
    return (out, lse) if with_lse else out


def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int | Tensor,
    seqused_k: Tensor,
    max_seqlen_k: int | Tensor,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    block_table: Tensor,
    softcap: float = 0.0,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    *,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    num_splits: int = 0,
    return_lse: bool = False,
    attention_chunk: int = 0,
    sm_margin: int = 0,
    qv: Tensor | None = None,
) -> Any:
    """Prefill, chunked prefill and decode in one call on a paged cache. See also `flash_attn_varlen_func`.

    Args:
        q: (tokens, heads, head_dim): the newest tokens of each sequence, laid end to end.
        k, v: (pages, page_size, kv_heads, head_dim), with any strides. They already hold the new tokens.
        out: (tokens, heads, head_dim_v), filled in place and returned; or None.
        seqused_k: (batch,): each sequence's length, new tokens included.
        sinks: (heads,): one more logit in the softmax's denominator.
        return_lse: Returns (out, lse). lse is fp32, (heads, tokens).
    """
    request = Request(
        "unified", q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes,
        cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, seqused_k=seqused_k,
        block_table=block_table, sink=sinks, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        num_splits=num_splits, attention_chunk=attention_chunk, sm_margin=sm_margin, qv=qv,
    )  # fmt: skip
    return inference.unified(request, out, return_lse)
