"""With `qv`, FlashAttention-3 takes inputs that need gradients, and has none to give. flash_ck refuses them at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _RefusesBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attend: Callable[[], Any], *inputs: Tensor) -> Any:
        return attend()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise ValueError("attention has no backward pass with qv")


def attend(function: Callable[..., Any], *arguments: Any, qv: Tensor | None, **options: Any) -> Any:
    """Calls one of flash_ck's functions, and puts its refusal off until a gradient is asked for."""
    if qv is None or not torch.is_grad_enabled():
        return function(*arguments, qv=qv, **options)
    return _RefusesBackward.apply(lambda: function(*arguments, qv=qv, **options), *arguments[:3], qv)
