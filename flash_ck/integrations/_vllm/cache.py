"""vLLM's paged cache, and the write to it by slots."""

import torch
from torch import Tensor

from flash_ck import backends
from flash_ck.backends.protocol import Append
from flash_ck.integrations._vllm import constants


class Cache:
    """Views of one layer's (blocks, kv_heads, block_size, head_dim + value_dim), which may have any order of strides.

    An fp8 cache arrives as bytes, and `fp8` is then its dtype.
    """

    def __init__(self, whole: Tensor, head_dim: int, fp8: torch.dtype | None = None) -> None:
        self.whole = whole
        by_token = (whole if fp8 is None else whole.view(fp8)).transpose(1, 2)
        self.k, self.v = by_token[..., :head_dim], by_token[..., head_dim:]
        self.blocks, self.block_size = by_token.shape[:2]
        evenly_spaced = by_token.stride(0) == self.block_size * by_token.stride(1)
        self._by_slot = [x.flatten(0, 1)[:, None] for x in (self.k, self.v)] if evenly_spaced else None

    def store(self, k: Tensor, v: Tensor, slots: Tensor, k_descale: Tensor | None, v_descale: Tensor | None) -> None:
        """Token t goes to slot `slots[t]`, which counts through the blocks. It is dropped if that is -1 or absent.

        To the append kernel, each token is a sequence of its own.
        """
        if not (tokens := slots.shape[0]):
            return
        if self._by_slot and slots.dtype == torch.int64 and slots.stride(0) == 1:
            # Each slot is a page, and the low words of `slots` are a table of them: so no kernel has to narrow them.
            k_cache, v_cache = self._by_slot
            ends, table = constants.zeros(tokens, k.device), slots.view(torch.int32)[::2, None]
        else:
            # Each sequence has all the blocks in order, and ends at its slot.
            k_cache, v_cache = self.k, self.v
            ends, table = slots.int(), constants.arange(self.blocks, k.device).expand(tokens, -1)
        append = Append(k_cache, v_cache, k[:tokens, None], v[:tokens, None], ends, None, table, k_descale, v_descale)
        backends.select(k).append(append, None)
