"""Reads transformers' mask functions as a band, padding and documents, so that no (sq, sk) mask is built."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from flash_ck.integrations._transformers.lazy_mask import LazyMask, lazy_mask
from flash_ck.integrations._transformers.pattern import OPEN, Pattern, Window, may_wait
from flash_ck.mods.trace import trace

MaskFunction = Callable[..., Any]


def _recognise(function: MaskFunction, size: int | None, device: torch.device) -> tuple[Window | None, Tensor | None]:
    """A function's band and its tokens' documents, if it traces to the same program as one of the usual masks."""
    usual = {(-1, 0): masking_utils.causal_mask_function, OPEN: masking_utils.bidirectional_mask_function}
    if size is not None:
        usual = {
            (size - 1, 0): masking_utils.sliding_window_causal_mask_function(size),
            (size, size): masking_utils.sliding_window_bidirectional_mask_function(size),
        }
    for window, candidate in usual.items():
        if not torch.compiler.is_compiling() and function is candidate:
            return window, None
    try:
        program, captured = trace(None, function, device)
    except ValueError:
        return None, None
    # Later releases of transformers measure the band in position ids. Those step by one within a document, so it is
    # the same band.
    remap = getattr(masking_utils, "remap_positions_for_packed_sequence", None)
    packed = len(captured) in (1, 2) and all(tensor.dim() == 2 for tensor in captured)
    documents = captured[-1] if packed else None
    for window, candidate in usual.items():
        if packed and len(captured) == 2 and remap is not None:
            candidate = remap(candidate, captured[0])
        if documents is not None:
            candidate = masking_utils.and_masks(candidate, masking_utils.packed_sequence_mask_function(documents))
        if trace(None, candidate, device)[0] == program:
            return window, documents
    return None, None


def _padding(attention_mask: Tensor | None, kv_length: int, kv_offset: int) -> Tensor | None:
    if attention_mask is None:
        return None
    real = attention_mask[:, kv_offset : kv_offset + kv_length]
    if real.shape[1] == kv_length and may_wait(real) and real.all():
        return None
    return F.pad(real, (0, kv_length - real.shape[1]))[:, None, None]


def create_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    **kwargs: Any,
) -> LazyMask:
    """An `AttentionMaskInterface` function. A mask of no usual kind is built as it is for "sdpa"."""
    device = torch.empty(0, device=kwargs.get("device")).device
    window, documents = _recognise(mask_function, kwargs.get("local_size"), device)
    live_keys = q_offset + q_length - kv_offset
    ends_together = not isinstance(live_keys, Tensor) and live_keys == kv_length
    pattern = Pattern((batch_size, q_length, kv_length), padding=_padding(attention_mask, kv_length, kv_offset))

    if window is not None and documents is None and (ends_together or window == OPEN):
        pattern.window = window
    elif window is not None and documents is None and window[1] == 0:
        pattern.window = window
        pattern.live_keys = (
            torch.zeros(batch_size, dtype=torch.int32, device=device).add(live_keys).clamp(max=kv_length)
        )
    elif window is not None and documents is not None and ends_together and q_length == kv_length:
        pattern.window = window
        pattern = pattern.with_documents(documents)
    else:
        kwargs |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        offset: Any = q_offset
        pattern.irregular = masking_utils.sdpa_mask(
            batch_size, q_length, kv_length, offset, kv_offset, mask_function, attention_mask, **kwargs
        )
    return lazy_mask(pattern, dtype, device)
