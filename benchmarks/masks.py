"""Masks that are no band, for a sequence of any length."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_BLOCK = 128  # FlexAttention's


class Pattern(NamedTuple):
    """`shows(tables, batch, query, key)` uses only Python's operators, which FlashAttention-4's tracer follows too."""

    shows: Callable[[Any, Any, Any, Any], Any]
    tables: Sequence[Tensor] = ()

    @property
    def mask_mod(self) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
        shows, tables = self
        return lambda batch, head, query, key: shows(tables, batch, query, key)

    def evaluate(self, queries: Tensor, length: int) -> Tensor:
        keys = torch.arange(length, device=queries.device)
        return self.shows(self.tables, 0, queries[:, None], keys).expand(len(queries), length)


def _documents(length: int, device: torch.device) -> Pattern:
    """Causal, within documents of 256 to 3,000 tokens."""
    draw, shortest, longest = random.Random(0), min(256, length // 8), min(3000, length // 2)
    sizes = torch.tensor([draw.randint(shortest, longest) for _ in range(length // shortest + 1)])
    document = torch.repeat_interleave(sizes)[:length].to(device, torch.int32)
    return Pattern(lambda tables, batch, query, key: (tables[0][query] == tables[0][key]) & (key <= query), [document])


def _neighbourhood(length: int, device: torch.device) -> Pattern:
    """13 x 13, on a grid that is square up to a width of 128."""
    width = min(math.isqrt(length), 128)

    def shows(tables: Any, batch: Any, query: Any, key: Any) -> Any:
        down, across = query // width - key // width, query % width - key % width
        return (down <= 6) & (down >= -6) & (across <= 6) & (across >= -6)

    return Pattern(shows)


def _prefix(length: int, device: torch.device) -> Pattern:
    prefix = length // 8
    return Pattern(lambda tables, batch, query, key: (key < prefix) | (key <= query))


def _video(length: int, device: torch.device) -> Pattern:
    """A random tenth of the blocks, and each query's own."""
    blocks = -(-length // _BLOCK)
    kept = torch.rand(blocks, blocks, generator=torch.Generator().manual_seed(0)) < 0.1
    kept = kept.fill_diagonal_(True).to(device)
    return Pattern(lambda tables, batch, query, key: tables[0][query // _BLOCK, key // _BLOCK], [kept])


PATTERNS: dict[str, Callable[[int, torch.device], Pattern]] = {
    "documents": _documents,
    "neighbourhood": _neighbourhood,
    "prefix": _prefix,
    "video": _video,
    "causal": lambda length, device: Pattern(lambda tables, batch, query, key: key <= query),
    "everything": lambda length, device: Pattern(lambda tables, batch, query, key: key >= 0),
}


def density(pattern: str, length: int) -> float:
    """The share of the scores that are visible, to 251 evenly spread queries."""
    queries = torch.linspace(0, length - 1, min(251, length)).round().long()
    return float(PATTERNS[pattern](length, queries.device).evaluate(queries, length).float().mean())
