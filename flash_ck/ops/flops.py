"""What `FlopCounterMode` counts. As for PyTorch's own attention, that is every score, hidden or not."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from flash_ck.call import Attention, key_slots
from flash_ck.ops import attention
from flash_ck.ops.library import Op


def _has_values(tensor: Tensor | None) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta


def _lengths(cu_seqlens: Tensor | None, used: Tensor | None, batch: int, longest: int) -> list[int]:
    if used is not None and _has_values(used):
        return used.tolist()
    return cu_seqlens.diff().tolist() if cu_seqlens is not None and _has_values(cu_seqlens) else [longest] * batch


def _scores(call: Attention) -> int:
    if call.indices is not None:
        return call.q.shape[-2] * call.indices.numel()
    if call.cu_seqlens_q is None:
        batch, longest_q, longest_k = *call.q.shape[:2], key_slots(call)
    else:
        batch, longest_q, longest_k = call.cu_seqlens_q.shape[0] - 1, call.max_seqlen_q, call.max_seqlen_k
        if call.cu_seqlens_k is None:
            longest_k = longest_k or key_slots(call)
    if not any(map(_has_values, (call.cu_seqlens_q, call.seqused_q, call.seqused_k))):
        return batch * call.q.shape[-2] * longest_q * longest_k  # any of which may be symbolic
    queries = _lengths(call.cu_seqlens_q, call.seqused_q, batch, longest_q)
    keys = _lengths(call.cu_seqlens_k, call.seqused_k, batch, longest_k)
    return call.q.shape[-2] * sum(q * (k + call.appended) for q, k in zip(queries, keys, strict=True))


def _register(op: Op, packet: Any, qk_products: int, value_products: int) -> None:
    @register_flop_formula(packet, get_raw=True)
    def count(*arguments: Any, **_: Any) -> int:
        call = op.unflatten(arguments)[0]
        depth = call.q.shape[-1] + (0 if call.qv is None else call.qv.shape[-1])
        return 2 * _scores(call) * (qk_products * depth + value_products * call.v.shape[-1])


for _name in ("forward", "forward_into", "append_forward"):
    _register(getattr(attention, _name), getattr(torch.ops.flash_ck, _name), qk_products=1, value_products=1)
for _name in ("backward", "backward_with_captured"):
    _register(getattr(attention, _name), getattr(torch.ops.flash_ck, _name), qk_products=3, value_products=2)
_register(attention.jvp, torch.ops.flash_ck.jvp, qk_products=3, value_products=3)
