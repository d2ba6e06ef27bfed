"""Builds and loads a layer's kernels before the first request, by making an empty call of each kind."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from flash_ck._C import SHORT_KEYS
from flash_ck.backends.kernels.catalogue import every_height
from flash_ck.integrations._vllm.cache import Cache, LatentCache
from flash_ck.integrations._vllm.layer import Layer
from flash_ck.integrations._vllm.step import Step

_EXACT_LENGTHS = 16  # above it, numbers of queries share their kernels up to each power of two: see plan/tiles.h
_MANY_SEQUENCES = 8192  # enough for any GPU to choose the tiles for short ones


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    fp8: torch.dtype | None  # the cache's dtype, if it is not `dtype`
    block_size: int | None  # None for an encoder
    latent: bool = False  # the values are the keys' leading columns


@every_height()
def warm_up(layer: Layer, shape: Shape, most_queries: int, device: torch.device) -> None:
    def empty(*sizes: int) -> Tensor:
        return torch.empty(sizes, dtype=shape.dtype, device=device)

    index = torch.zeros(2, dtype=torch.int32, device=device)
    no_slot = torch.full((1,), -1, device=device)
    descale = None if shape.fp8 is None else torch.ones((), dtype=torch.float32, device=device)
    stored = (shape.value_dim, shape.head_dim - shape.value_dim) if shape.latent else (shape.head_dim, shape.value_dim)
    cache = None
    if shape.block_size is not None:
        whole = torch.empty(
            1, shape.kv_heads, shape.block_size, sum(stored), dtype=shape.fp8 or shape.dtype, device=device
        )
        cache = LatentCache(whole[0], stored[0], shape.fp8) if shape.latent else Cache(whole, stored[0], shape.fp8)

    def tensors(tokens: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        k, v = (empty(tokens, shape.kv_heads, dim) for dim in stored)
        return empty(tokens, shape.heads, shape.head_dim), k, v, empty(tokens, shape.heads, shape.value_dim)

    # With one key, a call that may choose its splits has one.
    layers = [layer] if layer.num_splits == 1 else [layer, replace(layer, num_splits=2)]
    for queries in _lengths(most_queries if len(layers) > 1 else 1):
        q, k, v, out = tensors(queries)
        step = Step(queries, queries, 1, index, index[:1], index[None, :1], no_slot, causal=cache is not None)
        for each in layers:
            if cache is None:
                each.encode(q, k, v, out, step)
            else:
                cache.store(k, v, no_slot, descale, descale)
                each.attend(q, cache, out, step, descale, descale)

    if cache is None and layer.num_splits == 0:
        offsets = index.new_zeros(_MANY_SEQUENCES + 1)
        for length in (*range(1, _EXACT_LENGTHS), *range(_EXACT_LENGTHS, SHORT_KEYS + 1, 16)):
            layer.encode(*tensors(length), Step(length, length, length, offsets, index, index, no_slot, causal=False))


def _lengths(most: int) -> Iterator[int]:
    """The least of each class of lengths."""
    length = 1
    while length <= most:
        yield length
        length = length + 1 if length <= _EXACT_LENGTHS else 2 * length - 1
