"""The kernels want rows of whole, aligned 16-byte cells, and packed int32 indices. Other tensors are copied to suit."""

from typing import TypeVar

import torch
from torch import Tensor

from flash_ck import _C
from flash_ck.backends.protocol import Append
from flash_ck.call import Attention
from flash_ck.limits import CELL_BYTES, NARROW_HEAD_DIM, padded_dim
from flash_ck.rtc.toolchain.kernel import dtype_name
from flash_ck.rtc.toolchain.targets import Target

_MAX_COPY = 4  # of a cache, in sizes of q
_INDICES = (
    "cu_seqlens_q",
    "cu_seqlens_k",
    "seqused_q",
    "seqused_k",
    "leftpad_k",
    "cache_batch_idx",
    "block_table",
    "cache_seqlens",
    "indices",
    "cu_seqlens_k_new",
    "rotary_seqlens",
)

Call = TypeVar("Call", Attention, Append)


def _fits(tensor: Tensor, columns: int) -> bool:
    return tensor.size(-1) == columns and _C.load_bytes(tensor) == CELL_BYTES


def readable(tensor: Tensor, columns: int) -> Tensor:
    """The tensor, or a copy padded with zeros."""
    if _fits(tensor, columns):
        return tensor
    allocate = tensor.new_empty if tensor.size(-1) == columns else tensor.new_zeros
    copy = allocate(*tensor.shape[:-1], columns)
    copy[..., : tensor.size(-1)] = tensor
    return copy


def writable(tensor: Tensor, columns: int) -> Tensor:
    """The tensor, or a stand-in to `copy_back` from."""
    return tensor if _fits(tensor, columns) else tensor.new_empty(*tensor.shape[:-1], columns)


def copy_back(tensor: Tensor, stand_in: Tensor) -> None:
    if stand_in is not tensor:
        tensor.copy_(stand_in[..., : tensor.size(-1)])


def index(tensor: Tensor) -> Tensor:
    if tensor.dtype != torch.int32:
        limits = torch.iinfo(torch.int32)
        tensor = tensor.clamp(limits.min, limits.max).int()  # so that a bad value stays a bad one
    return tensor if tensor.size(-1) <= 1 or tensor.stride(-1) == 1 else tensor.contiguous()


def indices(call: Call) -> Call:
    given = {name: tensor for name in _INDICES if (tensor := getattr(call, name, None)) is not None}
    return call._replace(**{name: index(tensor) for name, tensor in given.items()})  # type: ignore[arg-type]


def check_dtype(q: Tensor, target: Target) -> None:
    """No copy can mend this."""
    if q.itemsize > 4:
        raise TypeError(f"q must be float32, float16, bfloat16 or fp8 for the kernels, got {q.dtype}")
    if reason := target.refusal(dtype_name(q.dtype)):
        raise ValueError(reason)


def _reads_in_place(call: Attention) -> bool:
    """Small loads are slower than a copy, but a copy takes all of a cache, however few of its keys are read."""
    chooses = (call.block_table, call.seqused_k, call.cache_batch_idx, call.leftpad_k, call.indices)
    if call.dropout_p or (call.window_left < 0 and all(each is None for each in chooses)):
        return False
    if call.indices is not None and (call.k.stride(-1), call.v.stride(-1)) != (1, 1):
        return False  # the zeros that stand in for a skipped key are contiguous
    # With one split, the choice must not depend on a sequence's companions.
    return call.num_splits == 1 or call.k.numel() > _MAX_COPY * call.q.numel()


def _joined(qv: Tensor, q: Tensor, value_dim: int, head_dim: int) -> Tensor:
    """The one query of a key whose leading columns are its values."""
    parts = [x if x.size(-1) == columns else readable(x, columns) for x, columns in ((qv, value_dim), (q, head_dim))]
    if q.itemsize == 1:  # torch 2.8 cannot join fp8
        return readable(torch.cat([x.view(torch.uint8) for x in parts], -1).view(q.dtype), value_dim + head_dim)
    return readable(torch.cat(parts, -1), value_dim + head_dim)


def attention(call: Attention, *, forward: bool) -> Attention:
    """If it has `qv`, q now begins with that."""
    head_dim, value_dim = (padded_dim(t.size(-1), call.k.itemsize) for t in (call.q, call.v))
    q = readable(call.q, head_dim) if call.qv is None else _joined(call.qv, call.q, value_dim, head_dim)
    k, v = call.k, call.v
    if call.scaled_rows:
        if _C.load_bytes(k) != CELL_BYTES:
            raise ValueError(f"k_cache must have contiguous rows that are aligned to {CELL_BYTES} bytes")
        return indices(call)._replace(q=q)
    any_layout = forward and call.qv is None  # shared values are read in whole cells
    in_place = any_layout and _reads_in_place(call)
    in_runs = call.block_table is None and call.indices is None
    transposes = any_layout and in_runs and max(head_dim, value_dim) <= NARROW_HEAD_DIM and _C.is_column_major(v)
    return indices(call)._replace(
        q=q,
        k=k if in_place and _C.load_bytes(k) else readable(k, head_dim),
        v=v if (in_place and _C.load_bytes(v)) or transposes else readable(v, value_dim),
        rng_state=None if call.rng_state is None else call.rng_state.contiguous(),
    )
