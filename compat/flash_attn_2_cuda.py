"""The entry points of flash_attn's extension module, which TransformerEngine imports."""

from torch import Tensor

from flash_ck import checks, flash_attn_with_kvcache
from flash_ck.interface import passes

__all__ = ["bwd", "fwd", "fwd_kvcache", "varlen_bwd", "varlen_fwd"]


def _refuse(generator: object) -> None:
    if generator is not None:
        raise ValueError("generator must be None: dropout is seeded from the device's default generator")


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float | None,
    return_softmax: bool,
    generator: None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _refuse(generator)
    options = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    return passes.forward(passes.call_of(q, k, v, options), return_softmax, out)


def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float | None,
    return_softmax: bool,
    generator: None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _refuse(generator)
    options = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    call = passes.call_of(q, k, v, options, lengths, block_table=block_table, leftpad_k=leftpad_k, seqused_k=seqused_k)
    return passes.forward(call, return_softmax, out)


def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float | None,
    deterministic: bool,
    generator: None,
    rng_state: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _refuse(generator)
    options = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    call = passes.call_of(q, k, v, options)
    return passes.backward(call, out, softmax_lse, dout, (dq, dk, dv), rng_state, deterministic)


def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float | None,
    deterministic: bool,
    generator: None,
    rng_state: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _refuse(generator)
    options = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    call = passes.call_of(q, k, v, options, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
    return passes.backward(call, out, softmax_lse, dout, (dq, dk, dv), rng_state, deterministic)


def fwd_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache_seqlens: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    out: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float | None,
    rotary_interleaved: bool,
    num_splits: int,
) -> tuple[Tensor, Tensor]:
    if out is not None:  # before the cache is written
        checks.out(out, q, v_cache)
    result, lse = flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad, block_table,
        softmax_scale, causal, (window_size_left, window_size_right), softcap or 0.0, rotary_interleaved, alibi_slopes,
        num_splits, return_softmax_lse=True,
    )  # fmt: skip
    return result if out is None else out.copy_(result), lse
