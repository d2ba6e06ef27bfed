"""Masks that are no band, as FlexAttention's functions of (batch, head, query, key), for a sequence of any length."""

import math
import random
from collections.abc import Callable

import torch
from torch import Tensor

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_BLOCK = 128  # FlexAttention's


def _documents(length: int, device: torch.device) -> MaskMod:
    """Causal, within documents of 256 to 3,000 tokens."""
    draw, shortest, longest = random.Random(0), min(256, length // 8), min(3000, length // 2)
    sizes = torch.tensor([draw.randint(shortest, longest) for _ in range(length // shortest + 1)])
    document = torch.repeat_interleave(sizes)[:length].to(device, torch.int32)
    return lambda batch, head, query, key: (document[query] == document[key]) & (key <= query)


def _neighbourhood(length: int, device: torch.device) -> MaskMod:
    """13 x 13, on a square grid."""
    side = math.isqrt(length)
    return lambda batch, head, query, key: (
        (torch.abs(query // side - key // side) <= 6) & (torch.abs(query % side - key % side) <= 6)
    )


def _prefix(length: int, device: torch.device) -> MaskMod:
    prefix = length // 8
    return lambda batch, head, query, key: (key < prefix) | (key <= query)


def _video(length: int, device: torch.device) -> MaskMod:
    """A random tenth of the blocks, and each query's own."""
    blocks = -(-length // _BLOCK)
    kept = torch.rand(blocks, blocks, generator=torch.Generator().manual_seed(0)) < 0.1
    kept = kept.fill_diagonal_(True).to(device)
    return lambda batch, head, query, key: kept[query // _BLOCK, key // _BLOCK]


PATTERNS: dict[str, Callable[[int, torch.device], MaskMod]] = {
    "documents": _documents,
    "neighbourhood": _neighbourhood,
    "prefix": _prefix,
    "video": _video,
    "causal": lambda length, device: lambda batch, head, query, key: key <= query,
    "everything": lambda length, device: lambda batch, head, query, key: key >= 0,
}


def evaluate(mask_mod: MaskMod, queries: Tensor, length: int) -> Tensor:
    zero, keys = queries.new_zeros(()), torch.arange(length, device=queries.device)
    return mask_mod(zero, zero, queries[:, None], keys).expand(len(queries), length)


def density(pattern: str, length: int) -> float:
    """The share of the scores that are visible, to 251 evenly spread queries."""
    queries = torch.linspace(0, length - 1, min(251, length)).round().long()
    return float(evaluate(PATTERNS[pattern](length, queries.device), queries, length).float().mean())
