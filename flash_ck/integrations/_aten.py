"""Kernels for the aten ops behind PyTorch's flash backend, and for fp32 and wide heads behind its memory-efficient one.

The flash ops' `is_causal` is bottom-right, as flash_attn's is. The others' is top-left.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flash_ck.call import Attention, check_backward
from flash_ck.interface import passes
from flash_ck.ops import attention

# A compiled graph checks each result against the op's meta kernel, which lays the seed out differently on ROCm.
_SEED_IN_TWO = torch.version.hip is not None
# The backward op is not told of a debug mask, so an offset of this shape tells it whose dropout to repeat.
_PYTORCHS_OFFSET = (1, 1)
_FLASH_HEAD_DIM = 256  # on NVIDIA, PyTorch gives wider heads to its memory-efficient backend
_LSE_MULTIPLE = 1 if torch.version.hip else 32  # of the queries in that backend's LSE


class _NotServed(ValueError):
    """Raised before anything is written, or drawn from the generator."""


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    try:
        from flash_ck.backends import kernels
        from flash_ck.rtc.toolchain import compilers

        compilers.compiler_for(kernels.for_gpu(device.index).arch)
    except (ImportError, RuntimeError, ValueError) as error:
        warnings.warn(f"attention on {device} stays PyTorch's: {error}", stacklevel=1)
        return False
    return True


def _call_of(q: Tensor, *arguments: Any, trains: bool = True, **keywords: Any) -> Attention:
    if q.is_cuda and not _has_kernels(q.device):
        raise _NotServed(f"flash_ck has no kernels for {q.device}")
    try:
        call = passes.call_of(q, *arguments, **keywords)
        if trains:
            check_backward(call)  # so that both passes are served, or neither
    except (TypeError, ValueError) as error:
        raise _NotServed(str(error)) from None
    return call


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    options = (dropout_p, scale, is_causal, window_size_left, window_size_right, 0.0, alibi_slopes)
    lengths = None if cum_seq_q is None else (cum_seq_q, cum_seq_k, max_q, max_k)
    call = _call_of(q, k, v, options, lengths, block_table=block_table, seqused_k=seqused_k, num_splits=num_splits or 0)
    if return_debug_mask:
        raise _NotServed("return_debug_mask must be False: flash_ck never stores the probabilities")
    out, lse, _, state = passes.forward(call, out=torch.empty_like(q) if q.shape[-1] == v.shape[-1] else None)
    if _SEED_IN_TWO:
        return out, lse, state[0].clone(), state[1].clone(), q.new_empty(0)
    return out, lse, state.view(torch.uint64), q.new_empty((), dtype=torch.uint64), q.new_empty(0)


def _backward(
    dout: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    seed: Tensor,
    offset: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    options = (dropout_p, scale, is_causal, window_size_left, window_size_right, 0.0, None)
    lengths = None if q.dim() == 4 or cum_seq_q is None else (cum_seq_q, cum_seq_k, max_q, max_k)
    call = _call_of(q, k, v, options, lengths)
    if dout is None or lse.dim() != q.dim() - 1 or (dropout_p and offset.shape == _PYTORCHS_OFFSET):
        raise _NotServed("the backward pass needs a gradient, and a forward pass that was flash_ck's")
    state = None
    if dropout_p:
        state = torch.stack((seed, offset)) if _SEED_IN_TWO else seed.view(torch.int64)
    into = (torch.empty_like(q), torch.empty_like(k), torch.empty_like(v))
    return passes.backward(call, out, lse, dout, into, state, deterministic=False)[:3]


def _sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    out, lse, *rest = _forward(q, k, v, None, None, 0, 0, dropout_p, is_causal, return_debug_mask, scale=scale)
    return out.transpose(1, 2), lse, None, None, q.shape[1], k.shape[1], *rest


def _sdpa_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    """Takes what `_backward` does, with the heads of the first five before their tokens."""
    tokens_first: list[Any] = [x if x is None else x.transpose(1, 2) for x in arguments[:5]]
    gradients = _backward(*tokens_first, *arguments[5:], scale=scale)
    return tuple(gradient.transpose(1, 2) for gradient in gradients)


def _efficient_call(
    inputs: tuple[Tensor, ...],
    bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    trains: bool,
) -> Attention:
    q, k, v = (x.transpose(1, 2) for x in inputs)
    if (max(q.shape[-1], v.shape[-1]) <= _FLASH_HEAD_DIM and q.dtype != torch.float32) or dropout_p:
        served = f"for float32, or head dims above {_FLASH_HEAD_DIM}"
        raise _NotServed(f"flash_ck takes this op only {served}, without dropout")
    options = (0.0, scale, is_causal, None, None, 0.0, None)
    return _call_of(q, k, v, options, trains=trains, diagonal="top_left", bias=bias)


def _efficient_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    call = _efficient_call((query, key, value), attn_bias, dropout_p, is_causal, scale, trains=compute_log_sumexp)
    out, lse, _, _ = passes.forward(call)
    if not compute_log_sumexp:
        lse = lse.new_empty(*lse.shape[:2], 0)
    elif padding := -lse.shape[-1] % _LSE_MULTIPLE:
        lse = F.pad(lse, (0, padding), value=torch.inf)
    return out.transpose(1, 2), lse, *(torch.empty((), dtype=torch.int64, device="cpu") for _ in range(2))


def _efficient_backward(
    dout: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    needed: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    call = _efficient_call((query, key, value), attn_bias, dropout_p, is_causal, scale, trains=True)
    if dout is None:
        raise _NotServed("the backward pass needs a gradient")
    out, lse, dout = out.transpose(1, 2), lse[..., : query.shape[2]], dout.transpose(1, 2)
    passes.check_results(call, out, lse, dout)
    *gradients, dbias, _ = attention.run_backward(call, out, lse, dout, None, False, needed[3], False, with_delta=False)
    if dbias is not None and (padding := -dbias.shape[-1] % 16):  # as the op's meta kernel lays it out
        dbias = F.pad(dbias, (0, padding))[..., :-padding]
    return *(gradient.transpose(1, 2) for gradient in gradients), dbias  # type: ignore[union-attr]


_KERNELS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _sdpa_forward,
    "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
    "_scaled_dot_product_efficient_attention": _efficient_forward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}


def _or_pytorchs(ours: Callable[..., Any], pytorchs: Any) -> Callable[..., Any]:
    """Both passes judge the same tensors and options, so they go to the same kernels."""

    def kernel(keys: torch.DispatchKeySet, *arguments: Any, **keywords: Any) -> Any:
        try:
            return ours(*arguments, **keywords)
        except _NotServed:
            results = pytorchs.call_boxed(keys, *arguments, **keywords)
        if ours in (_forward, _sdpa_forward) and results[-1] is not None and results[-1].numel():
            return *results[:-2], results[-2].reshape(_PYTORCHS_OFFSET), results[-1]
        return results

    return kernel


class Override:
    """Stands in for PyTorch's kernels, for the calls that flash_ck can serve, until it is removed."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self._library: torch.library.Library | None = torch.library.Library("aten", "IMPL", dispatch_key)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in _KERNELS.items():
                if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", dispatch_key):
                    pytorchs = torch.library.get_kernel(f"aten::{name}", dispatch_key)
                    self._library.impl(name, _or_pytorchs(kernel, pytorchs), with_keyset=True)
                else:
                    self._library.impl(name, kernel)
        # On Hopper, PyTorch tries cuDNN before its flash backend, and would never get here. Without the math backend,
        # though, some calls have only cuDNN.
        self._had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        if torch.backends.cuda.math_sdp_enabled():
            torch.backends.cuda.enable_cudnn_sdp(False)

    def remove(self) -> None:
        self._library = None  # its registrations end with it
        torch.backends.cuda.enable_cudnn_sdp(self._had_cudnn)
