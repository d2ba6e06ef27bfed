"""Writing to a tensor that autograd would keep from being written, as `flash_attn`'s rotary kernel does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta


class _SameMemory(torch.autograd.Function):
    """A tensor with x's memory and gradient, which autograd does not know for a view of x."""

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.data

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


@torch.compiler.allow_in_graph
def _one_element_if_protected(x: Tensor) -> Tensor:
    """torch.compile cannot trace these questions, but it runs this function for the shape of its result."""
    base = x._base
    protected = x.is_leaf or (base is not None and (base.is_leaf or _get_creation_meta(x) != CreationMeta.DEFAULT))
    return torch.empty(int(protected), device="cpu")


def edit(x: Tensor, write: Callable[[Tensor], Any]) -> Tensor:
    """Lets `write` change x, and returns a tensor with the new values and their gradient.

    That is x itself, unless autograd protects it: a leaf, a view of one, or a view such as those that `split` gives.
    """
    if not (x.requires_grad and _one_element_if_protected(x).numel()):
        write(x)
        return x
    if not torch.compiler.is_compiling():
        write(edited := _SameMemory.apply(x))
        return edited
    write(edited := x.clone())  # a compiled graph would see through the shared memory
    with torch.no_grad():
        x.data.copy_(edited)
    return edited
