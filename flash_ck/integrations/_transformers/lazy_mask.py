"""The mask that a model is handed: eager attention's tensor, built only if the model's own code reads it."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from flash_ck.integrations._transformers.pattern import Pattern

_VIEWS = ("T", "mT", "H", "mH", "data", "real")
_QUESTIONS = r"__len__|dim|size|numel|element_size|stride|storage_offset|untyped_storage|get_device|_?is_(?!nonzero).*"
# What generate, activation checkpointing and the libraries that spread a model over devices do to every input.
_MOVES = ("to", "contiguous", "detach")


@torch.compiler.assume_constant_result
def _kind_of(function: Any) -> str:
    """Whether a function asks about a tensor, moves it, or needs its values."""
    name = function.__name__
    if name == "__get__":
        return "use" if function.__self__.__name__ in _VIEWS else "question"
    if re.fullmatch(_QUESTIONS, name):
        return "question"
    return "move" if name in _MOVES else "use"


class LazyMask(Tensor):
    """(batch, 1, queries, keys): 0 where a key is visible, and the dtype's least value elsewhere."""

    pattern: Pattern
    built: Tensor | None

    def is_edited(self) -> bool:
        """Whether the model may have written to it, so that the pattern no longer holds."""
        return self.built is not None and (torch.compiler.is_compiling() or self.built._version > 0)

    def whole(self) -> Tensor:
        if self.built is None:
            with torch.inference_mode(False):  # or writes to it would not be counted
                lowest = torch.full((), torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device)
                self.built = torch.where(self.pattern.visible(self.device), 0, lowest)
        return self.built

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = _kind_of(func), kwargs or {}
        if kind == "question":
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if kind == "move" and isinstance(mask := args[0], LazyMask) and not mask.is_edited():
            moved = func(torch.empty(0, dtype=mask.dtype, device=mask.device), *args[1:], **kwargs)
            if (moved.dtype, moved.device) == (mask.dtype, mask.device):
                return mask
            if moved.is_floating_point():
                return lazy_mask(mask.pattern.to(moved.device), moved.dtype, moved.device)
        args, kwargs = tree_map_only(LazyMask, LazyMask.whole, (args, kwargs))
        return func(*args, **kwargs)


def lazy_mask(pattern: Pattern, dtype: torch.dtype, device: torch.device) -> LazyMask:
    batch, queries, keys = pattern.shape
    # Its one element is NaN, so that code which gets past `__torch_function__` cannot be wrong in silence.
    mask = torch.full((), torch.nan, dtype=dtype, device=device).expand(batch, 1, queries, keys).as_subclass(LazyMask)
    mask.pattern, mask.built = pattern, None
    return mask
