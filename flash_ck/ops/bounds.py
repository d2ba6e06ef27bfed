"""The checks that a tracer must not see: limits on sizes, which would become guards, and values in index tensors."""

import torch
from torch import Tensor

from flash_ck import _C
from flash_ck.backends.protocol import Append
from flash_ck.call import Attention, key_slots
from flash_ck.limits import MAX_SEQUENCE_HEADS, MAX_TOKENS
from flash_ck.mods.program import MAX_TENSORS, check_captured


def check_sizes(call: Attention) -> None:
    queries, keys = call.q.shape[-3], key_slots(call)
    if queries > MAX_TOKENS or keys > MAX_TOKENS:
        raise ValueError(f"q and k must each have fewer than 2**30 tokens, got {queries} and {keys}")
    if (batch := _batch(call)) * (heads := call.q.shape[-2]) > MAX_SEQUENCE_HEADS:
        raise ValueError(f"q must have batch * heads below 2**31, got {batch} * {heads}")
    if call.indices is not None and (topk := call.indices.shape[-1]) > MAX_TOKENS:
        raise ValueError(f"indices must list fewer than 2**30 keys for each query, got {topk}")
    if call.attention_chunk and len(call.captured) >= MAX_TENSORS:
        raise ValueError(f"with attention_chunk, score_mod and mask_mod may capture {MAX_TENSORS - 1} tensors at most")
    if call.mods:
        check_captured(call.mods, call.captured, call.q.device)


def check_values(call: Attention, sized_by_max_seqlen: bool = False, append: Append | None = None) -> None:
    """Those of the index tensors, where that needs no sync or the user asked for one."""
    cu_seqlens_q, table = call.cu_seqlens_q, call.block_table
    if cu_seqlens_q is table is call.seqused_q is call.seqused_k is call.leftpad_k is call.cache_batch_idx is None:
        return
    if call.q.is_cuda and (_C.getenv("FLASH_CK_CHECK") != "1" or torch.cuda.is_current_stream_capturing()):
        return
    queries = _check_queries(call)
    appended: Tensor | int = call.appended
    if append is not None and append.cu_seqlens_k_new is not None:
        appended = _lengths("cu_seqlens_k_new", append.cu_seqlens_k_new, len(append.k))
    ends = _check_keys(call, appended)
    has_pairs = sized_by_max_seqlen or call.bias is not None or call.attn_mask is not None
    # A cache call has no max_seqlen_k: its capacity sizes them.
    if has_pairs and cu_seqlens_q is not None and (call.max_seqlen_k or call.cu_seqlens_k is not None):
        _within("the key lengths", ends, call.max_seqlen_k, "max_seqlen_k, which sizes bias, attn_mask and S_dmask")
    if append is not None and append.rotary_cos is not None:
        rows, given = len(append.rotary_cos), append.rotary_seqlens
        name, starts = ("cache_seqlens", ends - appended) if given is None else ("rotary_seqlens", given)
        _within(name, starts, rows - appended, "the rows of rotary_cos less the new keys")
        if append.queries_advance:
            _within(name, starts, rows - queries, "the rows of rotary_cos less the queries")


def queries_advance(call: Attention) -> bool:
    """Whether rotary gives each query its own position, as it does when the call is causal or windowed."""
    return call.window_left >= 0 or call.window_right >= 0


def _batch(call: Attention) -> int:
    return call.q.shape[0] if call.cu_seqlens_q is None else call.cu_seqlens_q.shape[0] - 1


def _within(name: str, values: Tensor, largest: Tensor | int, meaning: str) -> Tensor:
    """The values, on the host, once each is seen to be from 0 to its `largest`."""
    values = values.to("cpu", torch.int64)
    bad = (values < 0) | (values > largest)
    if bad.any():
        at = tuple(bad.nonzero()[0].tolist())
        bound = int(largest[at]) if isinstance(largest, Tensor) else largest
        raise ValueError(f"{name} must be from 0 to {bound} ({meaning}), got {int(values[at])} at index {list(at)}")
    return values


def _lengths(name: str, cu_seqlens: Tensor, tokens: int) -> Tensor:
    offsets = _within(name, cu_seqlens, tokens, "the number of tokens")
    if offsets[0] != 0:
        raise ValueError(f"{name} must start at 0, got {int(offsets[0])}")
    return _within(f"the differences of {name}", offsets.diff(), tokens, "the number of tokens")


def _check_queries(call: Attention) -> Tensor | int:
    """Returns each sequence's slots."""
    slots: Tensor | int = call.q.shape[-3]
    if call.cu_seqlens_q is not None:
        slots = _lengths("cu_seqlens_q", call.cu_seqlens_q, call.q.shape[0])
    if call.seqused_q is not None:
        _within("seqused_q", call.seqused_q, slots, "the sequence's length")
    return slots


def _check_keys(call: Attention, appended: Tensor | int) -> Tensor:
    """Returns where each sequence's live keys end."""
    batch, slots = _batch(call), key_slots(call)
    if call.cu_seqlens_k is None:
        ends = torch.full((batch,), slots, device="cpu")
    elif call.block_table is None:
        ends = _lengths("cu_seqlens_k", call.cu_seqlens_k, slots)
    else:
        ends = _within("the differences of cu_seqlens_k", call.cu_seqlens_k.diff(), slots, "what block_table holds")

    if call.seqused_k is not None:
        name = "seqused_k or cache_seqlens" if call.cu_seqlens_k is None else "seqused_k"
        meaning = "the capacity less the new keys" if torch.as_tensor(appended).any() else "the sequence's slots"
        ends = _within(name, call.seqused_k, ends - appended, meaning) + appended
    starts = torch.zeros_like(ends)
    if call.leftpad_k is not None:
        starts = _within("cache_leftpad", call.leftpad_k, ends - appended, "cache_seqlens")
    if call.cache_batch_idx is not None:
        _within("cache_batch_idx", call.cache_batch_idx, len(call.k) - 1, "the last entry of the cache")
    if call.block_table is not None:
        table = call.block_table.cpu()
        edges = torch.arange(table.shape[1] + 1, device="cpu") * call.k.shape[1]
        live = edges.clamp(starts[:, None], ends[:, None]).diff() > 0
        _within("block_table", table * live, torch.where(live, len(call.k) - 1, 0), "the last page")
    return ends
