"""Refuses the derivatives that the ops do not have. PyTorch would take a custom op's tangent to be zero."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._library.autograd import make_autograd_impl
from torch.autograd import Function, forward_ad
from torch.library import CustomOpDef
from torch.utils._pytree import tree_leaves

_NO_SECOND = "flash_ck has no second derivative of attention"
_THROUGH_TANGENT = f"{_NO_SECOND}, and so no gradient through a tangent: detach the tangent"
_LIBRARY = torch.library.Library("flash_ck", "FRAGMENT")

Untraced = TypeVar("Untraced", bound=Callable[..., Any])
UNTRACED: list[Callable[..., Any]] = []


def refuse_second_derivative(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError(f"{_NO_SECOND}, only the first")


class Transformable(Function):
    """A function in the form that torch.func asks for; it cannot use a formula that is registered with an op."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None: ...

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(
            "flash_ck has no forward-mode derivative (jvp) of this. It has only the first, of the dense and varlen "
            "functions, by q, k, v, bias and learnable_sink. A backward pass belongs outside the dual level."
        )


def untraced(function: Untraced) -> Untraced:
    """Marks a function that looks at the transforms round it, which torch.compile's tracer cannot."""
    UNTRACED.append(function)
    return function


def keep_in_graph() -> None:
    """Comes before a call of one that is `untraced`, or of a `Transformable`."""
    if torch.compiler.is_dynamo_compiling():
        import flash_ck.ops.in_graph  # noqa: F401 (it brings in torch's compiler)


def apply(function: type[Transformable], *arguments: Any) -> Any:
    keep_in_graph()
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


def guard(op: CustomOpDef) -> None:
    """Has the op itself refuse tangents, for an exported program, which calls it directly."""
    below = make_autograd_impl(op._opoverload, op)

    def at_autograd(keyset: torch.DispatchKeySet, *values: Any) -> Any:
        if forward_ad._current_level >= 0:
            tensors = [x for x in tree_leaves(values) if isinstance(x, Tensor)]
            if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
                raise NotImplementedError(
                    "flash_ck has no forward-mode derivative (jvp) of an exported program: differentiate its module"
                )
        return below(keyset, *values)

    for key in ("AutogradCPU", "AutogradCUDA"):
        _LIBRARY.impl(op._opoverload, at_autograd, key, with_keyset=True)


@torch.library.custom_op("flash_ck::unless_tangent_has_gradient", mutates_args=())
def _unless_tangent_has_gradient(dout: Tensor, received: list[Tensor]) -> Tensor:
    """It gives dout again, so that no compiler drops it."""
    for gradient in received:
        torch._assert_async(~gradient.any(), _THROUGH_TANGENT)
    return dout.clone()


_unless_tangent_has_gradient.register_fake(lambda dout, received: torch.empty_like(dout))


def refuse_gradients_of_tangents(dout: Tensor, received: list[Tensor], is_traced: bool) -> Tensor:
    """A compiled graph has a gradient for each result that it gives, used or not. So there, zeros pass when it runs."""
    if not is_traced:
        raise NotImplementedError(_THROUGH_TANGENT)
    return _unless_tangent_has_gradient(dout, received)
