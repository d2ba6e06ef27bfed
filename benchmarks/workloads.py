"""An attention problem as data, the work that it stands for, and random inputs for it."""

import itertools
import random
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from benchmarks import masks
from flash_ck.limits import SCALED_GROUP, SCALED_ROW_BYTES, SCALED_VALUE_DIM

# Successive calls read different caches that add up to this much, so that none is served from an L2 or a last-level
# cache (50 MB on an H100, 256 MB on an MI300X).
_ROTATED_CACHE_BYTES = 512 << 20


@dataclass(frozen=True)
class Workload:
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    # varlen: batch x queries tokens, in skewed lengths up to `queries`. decode: a few queries a sequence, on a cache.
    # mixed: `prefills` requests of `queries` tokens, each after `cached` ones, and then decodes.
    layout: Literal["dense", "varlen", "decode", "mixed"] = "dense"
    causal: bool = False
    window: int | None = None
    dropout: float = 0.0
    softcap: float = 0.0
    alibi: bool = False
    bias: Literal["fixed", "trained"] | None = None  # of shape (1, heads, queries, keys)
    mask: str | None = None  # of masks.PATTERNS
    table: bool = False  # a learned score for each head and distance
    mask_as_tensor: bool = False  # of shape (batch, 1, queries, keys), and not as a function
    # Lengths are drawn evenly from this up. Varlen then has `batch` sequences; dense hides its padding by a mask.
    shortest: int | None = None
    prefills: int = 1
    cached: int = 0
    page_size: int | None = None
    ragged: bool = False
    fp8: bool = False  # the cache alone when decoding, else q, k and v
    fp32: bool = False
    latent: bool = False  # v is k's leading columns; in fp8, the rows are DeepSeek V3.2's
    topk: int = 0  # each query sees so many keys, drawn at random

    def sequences(self) -> list[tuple[int, int]]:
        """Each sequence's queries and keys."""
        draw = random.Random(0)
        if self.shortest:
            lengths = [draw.randint(self.shortest, self.keys) for _ in range(self.batch)]
            return [(length if self.layout == "varlen" else self.queries, length) for length in lengths]
        if self.layout == "varlen":
            shortest = 16
            lengths = [self.queries, shortest]
            while (left := self.batch * self.queries - sum(lengths)) > 0:
                length = int(shortest * (self.queries / shortest) ** draw.random())
                lengths.append(length if left - length >= shortest else min(left, self.queries))
            return [(length, length) for length in lengths]
        if self.layout == "mixed":
            prefills = [(self.queries, self.cached + self.queries)] * self.prefills
            return prefills + [(1, self.keys)] * (self.batch - self.prefills)
        shortest = self.keys // 8 if self.ragged else self.keys
        return [(self.queries, draw.randint(shortest, self.keys)) for _ in range(self.batch)]

    def flops(self, direction: str) -> float:
        """Of the visible scores alone. By convention a backward pass is 2.5 forward passes."""

        def visible(queries: int, keys: int) -> int:
            if not self.causal:
                return queries * (self.topk or keys)
            band = keys if self.window is None else self.window + 1
            return sum(min(band, keys - later) for later in range(queries))

        density = masks.density(self.mask, self.keys) if self.mask else 1
        scores = self.heads * density * sum(itertools.starmap(visible, self.sequences()))
        return 2 * scores * (self.head_dim + self.value_dim) * (2.5 if direction == "bwd" else 1)

    def cache_bytes(self) -> int:
        keys = sum(self.topk or keys for _, keys in self.sequences())
        if self.latent:
            return keys * (SCALED_ROW_BYTES if self.fp8 else 2 * self.head_dim)
        return keys * self.kv_heads * (self.head_dim + self.value_dim) * (1 if self.fp8 else 2)

    def copies(self) -> int:
        """How many sets of inputs to rotate over."""
        return min(32, -(-_ROTATED_CACHE_BYTES // self.cache_bytes())) if self.layout == "decode" else 1

    def tiny(self) -> "Workload":
        """The same features, at a size that a CPU runs at once."""
        keys = min(self.keys, 48)
        return replace(
            self,
            batch=min(self.batch, 2),
            queries=min(self.queries, keys - 16 * bool(self.cached)),
            keys=keys,
            heads=2 if self.latent else self.heads // self.kv_heads * 2,
            kv_heads=1 if self.latent else 2,
            page_size=self.page_size and 16,
            topk=self.topk and 8,
            window=self.window and 8,
            shortest=self.shortest and 8,
            prefills=min(self.prefills, 2),
            cached=self.cached and 16,
        )


@dataclass(frozen=True)
class Inputs:
    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    bias: Tensor | None
    mask: Tensor | None
    pattern: masks.Pattern | None
    table: Tensor | None
    slopes: Tensor | None
    descale: Tensor | None
    cu_seqlens: Tensor  # of the queries
    key_lengths: Tensor
    block_table: Tensor | None
    slots: Tensor | None  # of each query's keys, counted through the whole cache


def _fp8_dtype(device: torch.device) -> torch.dtype:
    fnuz = device.type == "cuda" and torch.version.hip and "gfx942" in torch.cuda.get_device_properties().gcnArchName
    return torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn


def _scaled_rows(keys: Tensor) -> Tensor:
    values, rotary = keys.split(SCALED_VALUE_DIM, -1)
    scales = torch.ones_like(values[..., ::SCALED_GROUP], dtype=torch.float32)
    parts = values.to(torch.float8_e4m3fn), scales, rotary
    return torch.cat([part.view(torch.uint8) for part in parts], -1)


def _chosen_slots(work: Workload, generator: torch.Generator) -> Tensor:
    ratings = torch.rand(work.batch, work.queries, work.keys, generator=generator, device=generator.device)
    firsts = torch.arange(work.batch, device=generator.device).view(-1, 1, 1) * work.keys
    return (firsts + ratings.topk(work.topk).indices).int()


def random_inputs(work: Workload, device: torch.device) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, fp8: bool = False) -> Tensor:
        values = torch.randn(
            shape, generator=generator, device=device, dtype=torch.float32 if work.fp32 else torch.bfloat16
        )
        return values.to(_fp8_dtype(device)) if fp8 else values

    def integers(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    queries, keys = zip(*work.sequences(), strict=True)
    q_shape = (sum(queries),) if work.layout in ("varlen", "mixed") else (work.batch, work.queries)
    k_shape = q_shape if work.layout == "varlen" else (work.batch, work.keys)
    block_table = None
    if work.page_size:
        k_shape = (work.batch * work.keys // work.page_size, work.page_size)
        block_table = torch.randperm(k_shape[0], generator=generator, device=device).int().view(work.batch, -1)
    mask, pattern = None, masks.PATTERNS[work.mask](work.keys, device) if work.mask else None
    if pattern and work.mask_as_tensor:
        seen = pattern.evaluate(torch.arange(work.queries, device=device), work.keys)
        mask, pattern = seen.repeat(work.batch, 1, 1, 1), None
    elif work.shortest and work.layout == "dense":
        mask = torch.arange(work.keys, device=device) < integers(list(keys)).view(-1, 1, 1, 1)
    bias_columns = -(-work.keys // 8) * 8  # PyTorch's memory-efficient kernel needs aligned rows
    q = normal(*q_shape, work.heads, work.head_dim, fp8=work.fp8 and work.layout != "decode")
    k = normal(*k_shape, work.kv_heads, work.head_dim, fp8=work.fp8 and not work.latent)
    return Inputs(
        q=q,
        k=_scaled_rows(k) if work.latent and work.fp8 else k,
        v=k[..., : work.value_dim] if work.latent else normal(*k_shape, work.kv_heads, work.value_dim, fp8=work.fp8),
        dout=normal(*q_shape, work.heads, work.value_dim),
        bias=normal(1, work.heads, work.queries, bias_columns)[..., : work.keys] if work.bias else None,
        mask=mask,
        pattern=pattern,
        table=normal(work.heads, work.queries + work.keys).float() if work.table else None,
        slopes=torch.logspace(-8 / work.heads, -8, work.heads, base=2, device=device) if work.alibi else None,
        descale=torch.ones((), device=device) if work.fp8 else None,
        cu_seqlens=integers([0, *itertools.accumulate(queries)]),
        key_lengths=integers(list(keys)),
        block_table=block_table,
        slots=_chosen_slots(work, generator) if work.topk else None,
    )
