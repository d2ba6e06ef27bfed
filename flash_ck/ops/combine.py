"""The op that merges attention over disjoint sets of keys."""

import torch
from torch import Tensor

from flash_ck import backends
from flash_ck.ops import derivatives


def _allocate(out_partial: Tensor, lse_partial: Tensor) -> tuple[Tensor, Tensor]:
    return out_partial.new_empty(out_partial.shape[1:]), lse_partial.new_empty(lse_partial.shape[1:])


@torch.library.custom_op("flash_ck::combine", mutates_args=())
def combine(out_partial: Tensor, lse_partial: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = _allocate(out_partial, lse_partial)
    backends.select(out).combine(out_partial, lse_partial, out, lse)
    return out, lse


combine.register_fake(_allocate)
derivatives.guard(combine)
