"""Refuses the derivatives that the ops do not have. PyTorch would take a custom op's tangent to be zero."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad


def refuse_second_derivative(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError("flash_ck has no second derivative of attention, only the first, in reverse mode")


class Transformable(Function):
    """A function in the form that torch.func asks for; it cannot use a formula that is registered with an op."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None: ...

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError("flash_ck has no forward-mode derivative (jvp) of attention, only reverse mode")


def apply(function: type[Transformable], *arguments: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        import flash_ck.ops.in_graph  # noqa: F401 (it brings in torch's compiler)
    return function.apply(*arguments)


class _NoTangents(Transformable):
    """Only a `Function` is shown the tangents of every nested transform."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*tensors: Tensor) -> Tensor:
        return tensors[0].new_empty(0, dtype=torch.float32)


def refuse_tangents(values: Any) -> None:
    if forward_ad._current_level >= 0:
        apply(_NoTangents, *[x for x in values if isinstance(x, Tensor)])
