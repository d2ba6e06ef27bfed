"""`attention_chunk`, made into a mask function. So the walk skips the other chunks' tiles, in both passes."""

import torch
from torch import Tensor

from flash_ck.call import Attention, key_slots, replaced
from flash_ck.mods import program


def as_mask(call: Attention) -> Attention:
    """The same call, in the terms that a backend takes."""
    if not call.attention_chunk:
        return call
    offsets = _diagonals(call)
    if isinstance(offsets, Tensor):
        captured = [*call.captured, offsets.int()]
    elif offsets:  # a number would be compiled in
        captured = [*call.captured, call.q.new_full((1,), offsets, dtype=torch.int32)]
    else:
        return replaced(call, mods=program.within_chunks(call.mods, call.attention_chunk))
    mods = program.within_chunks(call.mods, call.attention_chunk, len(call.captured), isinstance(offsets, Tensor))
    return replaced(call, mods=mods, captured=captured)


def _diagonals(call: Attention) -> Tensor | int:
    """The band's o: one for all sequences, or one for each."""
    if call.diagonal is not None or not call.q.numel():
        return call.diagonal or 0
    if call.cu_seqlens_q is not None and len(call.cu_seqlens_q) == 1:
        return 0
    queries = _lengths(call.seqused_q, call.cu_seqlens_q, call.q.shape[-3])
    keys = _lengths(call.seqused_k, call.cu_seqlens_k, key_slots(call))
    return (keys if call.leftpad_k is None else keys - call.leftpad_k) - (queries - call.appended)


def _lengths(used: Tensor | None, cu_seqlens: Tensor | None, slots: int) -> Tensor | int:
    return used if used is not None else slots if cu_seqlens is None else cu_seqlens.diff()
