"""PyTorch's attention functions lay their output out as the query is, and callers `view` it on that promise."""

import torch
from torch import Tensor


def laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    """`out`, with its axes in memory in the order of the query's."""
    if query.shape != out.shape:
        query = query[..., :1].expand(out.shape)
    like = torch.empty_like(query, dtype=out.dtype)
    for size, wanted, found in zip(out.shape, like.stride(), out.stride(), strict=True):
        if size > 1 and wanted != found:
            if torch._C._are_functorch_transforms_active():  # vmap may map over the keys, and not over the query
                like = out.new_empty_strided(like.shape, like.stride())
            return like.copy_(out)
    return out
