"""The `torch` backend: the kernels' algorithm, tile by tile, in PyTorch operations on CPU tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from flash_ck.backends.blockwise import attention, cache
from flash_ck.backends.protocol import Append, Gradients, Tangents, sink_weights
from flash_ck.call import Attention
from flash_ck.checks import lse_dtype, lse_shape


@contextmanager
def _as_a_kernel() -> Iterator[None]:
    """A kernel is seen by neither autograd nor autocast."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


class Blockwise:
    """Implements `protocol.Backend`."""

    @_as_a_kernel()
    def forward(self, call: Attention, out: Tensor, lse: Tensor | None, random_bytes: Tensor | None) -> None:
        q = call.q
        planes = q.new_empty((3, *lse_shape(q)), dtype=lse_dtype(q))
        attention.forward(call, out, planes, random_bytes)
        if lse is not None:
            lse.copy_(planes[: len(lse)] if lse.dim() == q.dim() else planes[0])

    @_as_a_kernel()
    def backward(self, call: Attention, gradients: Gradients) -> None:
        attention.backward(call, gradients)

    @_as_a_kernel()
    def jvp(self, call: Attention, out: Tensor, lse: Tensor, tangents: Tangents) -> None:
        planes = lse.new_empty((3, *tangents.lse.shape))
        attention.forward(call, out, planes, None, tangents)
        lse.copy_(planes[: len(lse)] if lse.dim() == out.dim() else planes[0])

    @_as_a_kernel()
    def append(self, call: Append, rotated_q: Tensor | None) -> None:
        cache.append(call, rotated_q)

    @_as_a_kernel()
    def combine(self, out_partial: Tensor, lse_partial: Tensor, out: Tensor, lse: Tensor) -> None:
        lse.copy_(lse_partial.logsumexp(0))
        weights = lse_partial.softmax(0).masked_fill(lse_partial == -torch.inf, 0).mT.unsqueeze(-1)
        out.copy_((weights * out_partial.masked_fill(weights == 0, 0)).sum(0))

    @_as_a_kernel()
    def sink_gradient(self, sink: Tensor, lse: Tensor, delta: Tensor, dsink: Tensor) -> None:
        per_head = (sink_weights(sink, lse) * delta).sum(-1)
        dsink.copy_(-(per_head.sum(0) if delta.dim() == 3 else per_head))

    @_as_a_kernel()
    def block_table(self, lists: Sequence[tuple[Tensor, Tensor]], table: Tensor) -> None:
        table.zero_()
        for number, (counts, indices) in enumerate(lists, 1):
            is_listed = torch.arange(indices.shape[-1], device=table.device) < counts[..., None]
            *rows, place = (is_listed & (indices >= 0) & (indices < table.shape[-1])).nonzero(as_tuple=True)
            table[(*rows, indices[(*rows, place)].long())] = number
