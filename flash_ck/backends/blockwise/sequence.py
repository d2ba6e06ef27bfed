"""Where a call's sequences lie, and which of their tiles the band touches."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from flash_ck.call import Attention, key_slots

# Large enough that PyTorch's time per operation is small beside the products; a head's scores still fit the L2.
QUERY_TILE, KEY_TILE = 128, 512

Keys = slice | Tensor  # a range of positions, or a list of them


def tiles(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def positions(tile: Keys) -> Tensor:
    return tile if isinstance(tile, Tensor) else torch.arange(tile.start, tile.stop, device="cpu")


def _shift(tile: Keys, offset: int) -> Keys:
    return tile + offset if isinstance(tile, Tensor) else slice(tile.start + offset, tile.stop + offset)


@dataclass
class Span:
    """Batch entries that are computed together: a whole dense batch, or one sequence. Tiles have heads on axis 1."""

    call: Attention
    batch: slice
    entries: slice  # the first axis of dense keys and values
    first_query: int
    queries: int
    first_key: int
    keys: int

    @property
    def diagonal(self) -> int:
        return self.keys - self.queries if self.call.diagonal is None else self.call.diagonal

    def query_tiles(self) -> Iterator[slice]:
        return tiles(0, self.queries, QUERY_TILE if self.call.indices is None else 1)

    def key_tiles(self, queries: slice) -> Iterator[Keys]:
        """Exactly the keys that one of these queries can see, so that no other enters a product."""
        left, right = self.call.window_left, self.call.window_right
        start = 0 if left < 0 else max(0, queries.start + self.diagonal - left)
        stop = self.keys if right < 0 else min(self.keys, queries.stop + self.diagonal + right)
        if self.call.indices is None:
            return tiles(start, stop, KEY_TILE)
        listed = self.at_queries(self.call.indices.unsqueeze(-2), queries).flatten().long()
        listed = listed[(listed >= start) & (listed < stop)]
        return (listed[tile] for tile in tiles(0, len(listed), KEY_TILE))

    def at_queries(self, tensor: Tensor, queries: slice) -> Tensor:
        """A view into a tensor laid out like q."""
        tensor = tensor[self.batch] if self.call.cu_seqlens_q is None else tensor[None]
        return tensor[:, _shift(queries, self.first_query)].transpose(1, 2)

    def at_keys(self, tensor: Tensor, keys: Keys) -> Tensor:
        """A view into a tensor laid out like k; a copy, when that is paged or the keys are a list."""
        slots = _shift(keys, self.first_key)
        stored = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # torch 2.8 cannot index fp8
        if self.call.block_table is not None:
            tokens, page = positions(slots), tensor.shape[1]
            rows = stored[self.call.block_table[self.batch, tokens // page], tokens % page]
        else:
            rows = (stored[self.entries] if self.call.cu_seqlens_k is None else stored[None])[:, slots]
        return rows.view(tensor.dtype).transpose(1, 2)

    def at_scores(self, tensor: Tensor, queries: slice, keys: Keys | None = None) -> Tensor:
        """A view into a tensor laid out like the LSE or, with `keys`, like a bias. Broadcast axes stay so."""
        if self.call.cu_seqlens_q is not None:
            tensor = tensor[None]
        wanted = (self.batch, slice(None), _shift(queries, self.first_query), keys)
        return tensor[tuple(slice(None) if n == 1 else part for n, part in zip(tensor.shape, wanted, strict=False))]

    def per_head(self, tensor: Tensor) -> Tensor:
        """A tensor that broadcasts to (batch, heads), made to broadcast against a tile."""
        tensor = torch.atleast_2d(tensor)
        return (tensor if len(tensor) == 1 else tensor[self.batch])[..., None, None]


def spans(call: Attention) -> Iterator[Span]:
    indices = (
        call.cu_seqlens_q,
        call.cu_seqlens_k,
        call.seqused_q,
        call.seqused_k,
        call.leftpad_k,
        call.cache_batch_idx,
    )
    cu_q, cu_k, used_q, used_k, leftpad, entries = (None if t is None else t.tolist() for t in indices)
    batch = len(call.q) if cu_q is None else len(cu_q) - 1
    capacity = key_slots(call)
    if call.indices is None and all(t is None for t in indices):
        yield Span(call, slice(0, batch), slice(0, batch), 0, call.q.shape[1], 0, capacity)
        return

    for n in range(batch):
        first_query, queries = (0, call.q.shape[1]) if cu_q is None else (cu_q[n], cu_q[n + 1] - cu_q[n])
        first_key, keys = (0, capacity) if cu_k is None else (cu_k[n], cu_k[n + 1] - cu_k[n])
        if call.block_table is not None:
            first_key = 0
        if used_q is not None:
            queries = used_q[n]
        if used_k is not None:
            keys = used_k[n] + call.appended
        if leftpad is not None:
            first_key, keys = first_key + leftpad[n], keys - leftpad[n]
        entry = n if entries is None else entries[n]
        yield Span(call, slice(n, n + 1), slice(entry, entry + 1), first_query, queries, first_key, keys)
