"""The gather that OpenRLHF joins a ring's results with."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

__all__ = ["all_gather"]


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group, ctx.shard_shape = group, shard.shape
        shards = [shard.new_empty(shard.shape) for _ in range(dist.get_world_size(group))]
        dist.all_gather(shards, shard.contiguous(), group)
        return torch.cat(shards)

    @staticmethod
    def backward(ctx: Any, *received: Any) -> tuple[Tensor, None]:
        gradient = received[0].new_empty(ctx.shard_shape)
        dist.reduce_scatter(gradient, list(received[0].contiguous().split(len(gradient))), group=ctx.group)
        return gradient, None


def all_gather(input_: Tensor, process_group: dist.ProcessGroup | None) -> Tensor:
    """Every rank's tensor, joined along the first axis. Each gets the sum of the ranks' gradients for its part."""
    return _AllGather.apply(input_, process_group)
