"""The way from a request to its results. One of a kind that has passed its checks before is not checked again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ck import _C, autograd, checks
from flash_ck.call import Attention, Request, check, check_backward, replaced
from flash_ck.ops import bounds, library
from flash_ck.ops.seed import draw_rng_state

Check = Callable[[Request, torch.dtype | None], Attention]

_VERDICTS = _C.Verdicts(Request, Attention, checks.PLAIN_TENSORS)


def traced(score_mod: checks.Mod, mask_mod: checks.Mod, q: Any) -> tuple[str, Sequence[Tensor]]:
    """`Request.mods` and `Request.captured`. A q that is no tensor is about to be refused."""
    if (score_mod is None and mask_mod is None) or not isinstance(q, Tensor):
        return "", ()
    from flash_ck.mods.trace import trace  # it brings in torch's compiler, which takes a second

    return trace(score_mod, mask_mod, q.device)


def with_blocks(block_mask: Any, mask_mod: checks.Mod, q: Any, k: Any) -> checks.Mod:
    from flash_ck.mods.block_mask import as_mask_mod  # FlexAttention brings in torch's compiler too

    return as_mask_mod(block_mask, mask_mod, q, k)


def checked(request: Request, check: Check = check, casts: bool = True) -> tuple[Attention, bool]:
    """The call, and whether it is observed. If it is not, it is within the limits."""
    if request.qv is not None:
        checks.one_descale(request.k_descale, request.v_descale)  # no verdict's key tells two tensors from one
    if library.is_watched():
        return check(request, checks.autocast_dtype(request.q) if casts else None), True
    autocast = checks.autocast_dtype(request.q) if casts and torch._C._is_any_autocast_enabled() else None
    if (call := _VERDICTS.recall(request, autocast)) is not None:
        return call, False
    call = check(request, autocast)
    if library.is_observed(call):
        return call, True
    bounds.check_sizes(call)
    _VERDICTS.remember(request, autocast, call)
    return call, False


def attend(
    request: Request, deterministic: bool, return_attn_probs: bool, return_lse: bool, packed: Tensor | None = None
) -> Any:
    """What the dense and varlen functions return. `packed` is the qkv or kv that the request is cut from."""
    call, observed = checked(request)
    if (observed or call.captured or call.qv is not None) and autograd.will_have_gradients(call):
        check_backward(call)
    with_random_bytes = False
    if call.dropout_p:
        call, with_random_bytes = replaced(call, rng_state=draw_rng_state(call.q)), bool(return_attn_probs)
    with_lse = return_lse or return_attn_probs or call.max_logits
    lse: Any
    if observed or (call.captured and autograd.trains_captured(call)):
        out, lse, random_bytes = autograd.attend(call, bool(deterministic), with_random_bytes)
    else:
        out, lse, random_bytes = autograd.attend_eagerly(call, bool(deterministic), with_random_bytes, with_lse, packed)
    if not with_lse:
        return out
    results = [out, lse[0] if call.max_logits else lse] if return_lse or return_attn_probs else [out]
    if return_attn_probs:
        results.append(out.new_empty(0, dtype=torch.uint8) if random_bytes is None else random_bytes)
    if call.max_logits:
        results.append(lse[2].detach())
    return tuple(results)


def unpack(name: str, packed: Tensor, count: int, layout: tuple[str, ...]) -> tuple[Tensor, ...]:
    """A qkv or kv, cast if autocast is on, and then views of its `count` parts."""
    layout = (*layout[:-2], str(count), *layout[-2:])
    if (shape := checks.axes(name, packed, layout))[-3] != count:
        raise ValueError(f"{name} must have shape ({', '.join(layout)}), got {tuple(shape)}")
    if (dtype := checks.autocast_dtype(packed)) is not None:
        packed = checks.cast(packed, dtype)
    return packed, *packed.unbind(-3)
