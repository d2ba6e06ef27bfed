"""The op that gives a sink's gradient, from what the two passes leave."""

import torch
from torch import Tensor

from flash_ck import backends, checks
from flash_ck.ops import derivatives


def _allocate(sink: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    return sink.new_empty(sink.shape)


def run_sink_gradient(sink: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """See `Backend.sink_gradient`."""
    dsink = _allocate(sink, lse, delta)
    backends.select(delta).sink_gradient(sink, lse, delta, dsink)
    return dsink


@torch.library.custom_op("flash_ck::sink_gradient", mutates_args=())
def sink_gradient(sink: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    wide, (*batch, heads, queries) = checks.lse_dtype(delta), delta.shape
    shape = (*batch[:1], heads, queries)
    checks.shaped("delta", delta, (wide,), delta.device, shape)
    checks.shaped("lse", lse, (wide,), delta.device, (max(len(lse), 2), *shape))
    checks.shaped("sink", sink, (*checks.FLOAT, wide), delta.device, (heads,))
    return run_sink_gradient(sink, lse, delta)


sink_gradient.register_fake(_allocate)
derivatives.guard(sink_gradient)
