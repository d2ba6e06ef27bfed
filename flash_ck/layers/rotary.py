"""Rotary embeddings, as in `flash_attn.layers.rotary`. They are PyTorch operations, which torch.compile fuses."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from flash_ck.layers._in_place import edit

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def _split(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)


def _join(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack((first, second), dim=-1 if interleaved else -2).flatten(-2)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The channels of x that the tables cover. The tables have no axis for heads."""
    first, second = _split(x[..., : 2 * cos.shape[-1]], interleaved)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    return _join(first * cos - second * sin, second * cos + first * sin, interleaved)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of channels by a right angle."""
    first, second = _split(x, interleaved)
    return _join(-second, first, interleaved)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """x is (batch, seqlen, heads, head_dim); cos and sin are ([batch,] seqlen, rotary_dim / 2)."""
    return torch.cat((_rotated(x, cos, sin, interleaved), x[..., 2 * cos.shape[-1] :]), dim=-1)


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Each token's row of the tables; -1 past the last sequence."""
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return tokens + (offsets.reshape(-1, 1) if isinstance(offsets, Tensor) else offsets)
    sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    starts = cu_seqlens[:-1] - offsets
    return torch.where(tokens < cu_seqlens[-1], tokens - starts[sequence], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first rotary_dim channels of x, in fp32 or wider. The tables get no gradient.

    Args:
        x: (batch, seqlen, heads, head_dim); with `cu_seqlens`, (tokens, heads, head_dim).
        cos, sin: (positions, rotary_dim / 2).
        interleaved: Whether channels pair as (2n, 2n + 1), or as (n, n + rotary_dim / 2).
        inplace: Writes to x's memory. Go on with the result: a leaf or an output of `split` keeps its old gradient.
        seqlen_offsets: An int or (batch,): the position of each sequence's first token. Positions that come from a
            tensor are not checked, and a token outside the tables is left as it is.
        max_seqlen: Not needed.
    """
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise ValueError(f"x must have 4 axes, or 3 with cu_seqlens, got shape {tuple(x.shape)}")
    if cos.dim() != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        shapes = f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        raise ValueError(f"cos and sin must both be (positions, at most {x.shape[-1] // 2}), got {shapes}")

    rows, width = cos.shape[0], 2 * cos.shape[1]
    cos, sin = cos.detach(), sin.detach()
    if cu_seqlens is None and not isinstance(seqlen_offsets, Tensor):
        end = seqlen_offsets + x.shape[1]
        if seqlen_offsets < 0 or end > rows:
            raise ValueError(f"cos must have rows for positions {seqlen_offsets} to {end - 1}, got {rows}")
        cos, sin = cos[seqlen_offsets:end], sin[seqlen_offsets:end]
    else:
        positions = _positions(x, seqlen_offsets, cu_seqlens)
        within = positions.clamp(0, rows - 1)
        outside = (within != positions).unsqueeze(-1)
        cos, sin = cos[within].masked_fill(outside, 1), sin[within].masked_fill(outside, 0)

    wide = torch.promote_types(x.dtype, torch.float32)
    rotated = _rotated(x[..., :width].to(wide), cos.to(wide), sin.to(wide), interleaved).to(x.dtype)
    if inplace:
        return edit(x, lambda target: target[..., :width].copy_(rotated))
    return rotated if width == x.shape[-1] else torch.cat((rotated, x[..., width:]), dim=-1)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place. qkv is (batch, seqlen, 3, heads, head_dim), or has all its heads on one axis."""
    parts: tuple[int | slice, int | slice] = (0, 1)
    if qkv.dim() == 4:
        if num_heads_q is None or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
            raise ValueError(f"num_heads_q must leave an even number of qkv's {qkv.shape[2]} heads, got {num_heads_q}")
        parts = (slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2))
    for_k = (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)

    def rotate(target: Tensor) -> None:
        apply_rotary_emb(target[:, :, parts[0]], cos, sin, interleaved, True, seqlen_offsets)
        apply_rotary_emb(target[:, :, parts[1]], *for_k, interleaved, True, seqlen_offsets)

    return edit(qkv, rotate)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place. kv is (batch, seqlen, 2, heads, head_dim)."""
    return edit(kv, lambda target: apply_rotary_emb(target[:, :, 0], cos, sin, interleaved, True, seqlen_offsets))


class RotaryEmbedding(torch.nn.Module):
    """RoPE (Su et al., 2021) with tables that grow as needed; with `scale_base`, XPos (Sun et al., 2022).

    Its attributes have `flash_attn`'s names, since models hand the tables to `flash_attn_with_kvcache`.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
        *,
        pos_idx_in_fp32: bool = True,  # flash_attn 2.7 had it, and llm-foundry passes it
    ) -> None:
        if not pos_idx_in_fp32:
            raise ValueError("pos_idx_in_fp32 must be True: positions are always in fp32")
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._decay(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = self._cos_k_cached = self._sin_k_cached = torch.empty(0, 0)

    def _fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return 1 / self.base ** self._fractions(device)

    def _decay(self, device: torch.device | str | None) -> Tensor:
        return (self._fractions(device) + 0.4) / 1.4

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RotaryEmbedding":
        """The buffers follow the module to a device, but neither `to_empty` nor a cast may touch their values."""
        before = {"inv_freq": self.inv_freq, "scale": self.scale}
        super()._apply(fn, recurse)
        for name, values in before.items():
            if values is not None and values.dtype == torch.float32:
                device = getattr(self, name).device
                self._buffers[name] = self._initial(name, device) if values.is_meta else values.to(device)
        return self

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Loaders such as `from_pretrained` replace a buffer on the meta device with memory that they do not fill."""
        replaced = self._buffers.get(name)
        if name in ("inv_freq", "scale") and replaced is not None and replaced.is_meta and tensor is not None:
            tensor = self._initial(name, tensor.device)
        super().register_buffer(name, tensor, persistent)

    def _initial(self, buffer: str, device: torch.device) -> Tensor:
        return self._compute_inv_freq(device) if buffer == "inv_freq" else self._decay(device)

    def _tables(self, seqlen: int, device: torch.device | None, dtype: torch.dtype | None) -> list[Tensor]:
        """cos and sin for q, and then for k."""
        # In 16 bits, as FSDP may leave the buffer, distant positions would get the same angle.
        is_usable = self.inv_freq.dtype == torch.float32 and not self.inv_freq.is_meta
        frequencies = self.inv_freq.to(device) if is_usable else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device).unsqueeze(-1)
        angles = positions * frequencies
        cos, sin = angles.cos(), angles.sin()
        if self.scale_base is None:
            return [cos.to(dtype), sin.to(dtype)] * 2
        scale = self._decay(device) ** ((positions - seqlen // 2) / self.scale_base)
        return [table.to(dtype) for table in (cos * scale, sin * scale, cos / scale, sin / scale)]

    def _has_tables(self, seqlen: int, device: torch.device | None, dtype: torch.dtype | None) -> bool:
        cos = self._cos_cached
        if not torch.compiler.is_compiling() and (type(cos) is not Tensor or cos.is_inference()):
            return False  # a tracer's stand-in, or a table that autograd cannot save
        return 0 < seqlen <= self._seq_len_cached == len(cos) and (cos.device, cos.dtype) == (device, dtype)

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        if self._has_tables(seqlen, device, dtype):
            return
        self._seq_len_cached = max(seqlen, self._seq_len_cached)
        with (
            contextlib.nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False),
            torch.no_grad(),
        ):
            tables = self._tables(self._seq_len_cached, device, dtype)
        self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached = tables

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates qkv, or q and kv, in place. With a tensor of offsets, `max_seqlen` says how far the tables go."""
        if max_seqlen is not None:
            seqlen = max_seqlen
        elif not isinstance(seqlen_offset, Tensor):
            seqlen = seqlen_offset + qkv.shape[1]
        elif not (seqlen := self._seq_len_cached):
            raise ValueError("max_seqlen must be given when seqlen_offset is a tensor, but it is None")

        # A graph makes tables of its own. Kept ones would carry its mode and its memory into later calls.
        is_captured = qkv.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
        if torch.compiler.is_compiling() or (is_captured and not self._has_tables(seqlen, qkv.device, qkv.dtype)):
            # Only XPos's centre and a given `max_seqlen` are remembered, since each new length compiles again.
            if self.scale_base is not None or max_seqlen is not None:
                seqlen = self._seq_len_cached = max(seqlen, self._seq_len_cached)
            cos, sin, cos_k, sin_k = self._tables(seqlen, qkv.device, qkv.dtype)
        else:
            self._update_cos_sin_cache(seqlen, qkv.device, qkv.dtype)
            cos, sin, cos_k, sin_k = self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached

        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)
