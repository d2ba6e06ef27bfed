"""vLLM's paged cache, and the write to it by slots."""

import torch
from torch import Tensor

from flash_ck import backends
from flash_ck.backends.protocol import Append


class Cache:
    """Views of one layer's (blocks, kv_heads, block_size, head_dim + value_dim), which may have any order of strides.

    An fp8 cache arrives as bytes, and `fp8` is then its dtype.
    """

    def __init__(self, whole: Tensor, head_dim: int, fp8: torch.dtype | None = None) -> None:
        self.whole = whole
        by_token = (whole if fp8 is None else whole.view(fp8)).transpose(1, 2)
        self.k, self.v = by_token[..., :head_dim], by_token[..., head_dim:]
        self.block_size = by_token.shape[1]
        self._stored: tuple[Tensor, Tensor] = self.k, self.v

    def store(self, k: Tensor, v: Tensor, slots: Tensor, k_descale: Tensor | None, v_descale: Tensor | None) -> None:
        """Token t goes to slot `slots[t]`, which counts through the blocks. It is dropped if that is -1 or absent."""
        if (tokens := slots.shape[0]) < k.shape[0]:
            k, v = k[:tokens], v[:tokens]
        append = Append(
            *self._stored,
            k,
            v if v.shape[-1] else None,
            None,
            k_descale=k_descale,
            v_descale=v_descale,
            slot_mapping=slots,
        )
        backends.select(k).append(append, None)


class LatentCache(Cache):
    """MLA's (blocks, block_size, latent + rotary columns). A row is a key, and its latent columns are the value.

    `store` takes those two parts, as one head each.
    """

    def __init__(self, whole: Tensor, latent_dim: int, fp8: torch.dtype | None = None) -> None:
        super().__init__(whole[:, None], latent_dim, fp8)
        self.whole = whole
        self.k, self.v = (whole if fp8 is None else whole.view(fp8))[:, :, None], self.k
