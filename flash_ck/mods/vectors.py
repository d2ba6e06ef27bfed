"""The PyTorch operations that a mod may use on vectors, in terms of those on scalars.

Text goes in and text comes out, so that a result can be cached, and torch.compile need not trace the unrolling.
"""

import functools
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from flash_ck.mods import program
from flash_ck.mods.operations import OPERATIONS
from flash_ck.mods.unroller import Unroller, check_count

_Axes = int | tuple[int, ...] | None

_VIEWS = """
    getitem select narrow unbind split chunk diagonal unsqueeze squeeze view view_as reshape reshape_as flatten
    unflatten expand expand_as broadcast_to t transpose swapaxes permute movedim
"""
VIEWS = frozenset(_VIEWS.split())  # their results may share elements with their first operand
_COPIES = ("repeat", "tile", "flip", "roll", "stack", "cat", "concat", "concatenate")


def _load(u: Unroller, slot: int, dtype: torch.dtype, *indices: Any) -> Tensor:
    """There is an index for each axis. PyTorch indexes a grid of only the positions that those list."""
    check_count(math.prod(len(index) for index in indices if isinstance(index, range)))
    listed: list[Tensor] = []
    within: list[Any] = []
    for index in indices:
        if index is None:
            within.append(None)
        elif isinstance(index, range):
            listed.append(u.vector(map(str, index)))
            within.append(slice(None))
        elif isinstance(index, Tensor):
            listed.append(index.flatten())
            within.append(torch.arange(index.numel(), device="cpu").view_as(index))
        else:
            positions = torch.tensor(index, device="cpu")
            listed.append(u.vector(map(str, positions.flatten().tolist())))
            within.append(torch.arange(positions.numel(), device="cpu").view_as(positions))
    return u.each("load", slot, dtype, *(grid[tuple(within)] for grid in torch.meshgrid(listed, indexing="ij")))


def _has_values(x: Any) -> bool:
    return isinstance(x, Tensor) or (isinstance(x, tuple) and any(map(_has_values, x)))


def _rearranged(name: str, u: Unroller, first: Any, *arguments: Any, **keywords: Any) -> Any:
    others = (*arguments, *keywords.values())
    if _has_values(others) and not name.endswith("_as"):
        raise ValueError("only a captured tensor takes an index that is a tensor")
    if any(isinstance(x, torch.dtype) for x in others):
        raise ValueError("it is not supported with a dtype")
    if name == "getitem":
        return first[arguments]
    if isinstance(first, Tensor):
        return getattr(first, name)(*arguments, **keywords)
    joined = getattr(torch, name)(first, *arguments, **keywords)
    return u.cast(joined, u.letter(joined))


def _filled(name: str, u: Unroller, x: Tensor, *arguments: Any, size: Any = None, **keywords: Any) -> Tensor:
    """`new_zeros` and its kin."""
    if size is None:
        is_spread = name != "new_full" and isinstance(arguments[0], int)
        size, arguments = (arguments, ()) if is_spread else (arguments[0], arguments[1:])
    return u.each(name, x.flatten()[0], (), *arguments, **keywords).expand(size)


def _typed_as(u: Unroller, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """Of another tensor only the dtype counts, so it does not broadcast."""
    return u.each("to", x, *(y.flatten()[0] if isinstance(y, Tensor) else y for y in arguments), **keywords)


def _terms(x: Tensor, dim: _Axes, keepdim: bool) -> list[Tensor]:
    """The parts of x that a reduction over these axes combines, each in the shape of its result."""
    shape = x.sum(dim, keepdim).shape
    axes = [dim] if isinstance(dim, int) else list(dim or range(x.dim()))
    leading = x.movedim(axes, list(range(len(axes))))
    return list(leading.reshape(-1, *shape))


def _reduced(name: str, u: Unroller, x: Tensor, dim: _Axes = None, keepdim: bool = False) -> Tensor:
    return functools.reduce(partial(u.each, name), _terms(x, dim, keepdim))


def _logical(name: str, u: Unroller, x: Tensor, dim: _Axes = None, keepdim: bool = False) -> Tensor:
    return _reduced(name, u, u.cast(x, "b"), dim, keepdim)


def _accumulated(name: str, u: Unroller, x: Tensor, dim: _Axes = None, keepdim: bool = False, dtype: Any = None) -> Any:
    """PyTorch sums and multiplies bools and integers in int64."""
    x = u.each("to", x, dtype) if dtype else u.cast(x, "f" if u.letter(x) == "f" else "l")
    return _reduced(name, u, x, dim, keepdim)


_sum = partial(_accumulated, "add")


def _mean(u: Unroller, x: Tensor, dim: _Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = _sum(u, x, dim, keepdim, dtype)
    return u.each("div", total, x.numel() // total.numel())


def _search(beats: str, u: Unroller, x: Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The extreme and its first index. A NaN is the extreme."""
    best, *others = _terms(x, dim, keepdim)
    index = u.each("zeros_like", best, dtype=torch.int64)
    for place, other in enumerate(others, 1):
        stays = u.each("or", u.each(beats, best, other), u.each("isnan", best))
        best, index = u.each("where", stays, best, other), u.each("where", stays, index, place)
    return best, index


def _extreme(name: str, beats: str, u: Unroller, x: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """`max` and `min`, which mean three things."""
    if _has_values((*arguments, *keywords.values())):
        return u.each(name, x, *arguments, **keywords)
    return _search(beats, u, x, *arguments, **keywords) if arguments or keywords else _reduced(name, u, x)


def _logsumexp(u: Unroller, x: Tensor, dim: _Axes, keepdim: bool = False) -> Tensor:
    largest = u.each("detach", _reduced("maximum", u, x, dim, True))
    shift = u.each("where", u.each("isinf", largest), 0, largest)
    total = _sum(u, u.each("exp", u.each("sub", x, shift)), dim, keepdim)
    return u.each("add", u.each("log", total), shift.reshape(total.shape))


def _vector_norm(u: Unroller, x: Tensor, ord: Any = 2, dim: _Axes = None, keepdim: bool = False) -> Tensor:
    if ord in (1, math.inf):
        return _reduced("add" if ord == 1 else "maximum", u, u.each("abs", x), dim, keepdim)
    if ord not in (2, "fro", None):
        raise ValueError(f"its order must be 1, 2 or inf, got {ord!r}")
    total = _sum(u, u.each("square", x), dim, keepdim)
    return u.each("where", u.each("eq", total, 0), 0, u.each("sqrt", total))  # so that its slope at 0 is 0


def _norm(u: Unroller, x: Tensor, p: Any = 2, dim: _Axes = None, keepdim: bool = False, **unused: Any) -> Tensor:
    if any(value is not None for value in unused.values()):
        raise ValueError("out and dtype must be None")
    return _vector_norm(u, x, p, dim, keepdim)


def _vecdot(u: Unroller, x: Tensor, y: Tensor, dim: int = -1) -> Tensor:
    return _reduced("add", u, u.each("mul", x, y), dim)


def _matmul(u: Unroller, input: Tensor, other: Tensor) -> Tensor:
    if not (input.dim() and other.dim()) or input.shape[-1] != other.shape[max(other.dim() - 2, 0)]:
        raise ValueError(f"shapes {tuple(input.shape)} and {tuple(other.shape)} cannot be multiplied")
    if other.dim() == 1:
        return _vecdot(u, input, other)
    return _vecdot(u, input[..., None], other if input.dim() == 1 else other.unsqueeze(-3), -2)


def _dot(u: Unroller, input: Tensor, tensor: Tensor) -> Tensor:
    if input.dim() != 1 or tensor.dim() != 1:
        raise ValueError(f"its operands must have one axis, got shapes {tuple(input.shape)} and {tuple(tensor.shape)}")
    return _matmul(u, input, tensor)


# A program has no operation of these names.
_OWN: dict[str, Callable[..., Any]] = {
    **{name: partial(_rearranged, name) for name in (*VIEWS, *_COPIES)},
    "sum": _sum,
    "prod": partial(_accumulated, "mul"),
    "mean": _mean,
    "any": partial(_logical, "or"),
    "all": partial(_logical, "and"),
    "amax": partial(_reduced, "maximum"),
    "amin": partial(_reduced, "minimum"),
    "argmax": lambda *arguments, **keywords: _search("ge", *arguments, **keywords)[1],
    "argmin": lambda *arguments, **keywords: _search("le", *arguments, **keywords)[1],
    "logsumexp": _logsumexp,
    "norm": _norm,
    "linalg_vector_norm": _vector_norm,
    "linalg_vecdot": _vecdot,
    "dot": _dot,
    **dict.fromkeys(("matmul", "mv", "mm"), _matmul),
}
_FILLS = ("new_zeros", "new_ones", "new_full")
# Any other of a program's operations applies to each element.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: lambda u, *x, name=name, **keywords: u.each(name, *x, **keywords) for name in OPERATIONS},
    **{name: partial(_filled, name) for name in _FILLS},
    **dict.fromkeys(("to", "type_as"), _typed_as),
    "new_tensor": lambda u, x, *arguments, **keywords: u.each("new_tensor", x.flatten()[0], *arguments, **keywords),
    "max": partial(_extreme, "maximum", "ge"),
    "min": partial(_extreme, "minimum", "le"),
    "load": _load,
    **_OWN,
}
OF_SHAPES = frozenset(_OWN)  # their integers are sizes and axes


def needs_unrolling(step: str) -> bool:
    name, *words = step.split()
    if name in _OWN or re.search(r"[\[:]|\((?!\))", step):  # a vector, a slice or a sequence
        return name in _OPERATIONS
    if name == "load":  # with a new axis
        return "None" in words
    if name in ("max", "min"):
        return len(words) == 1 or "dim=" in step
    return name in _FILLS and "()" not in step


@functools.lru_cache(maxsize=1024)
def unrolled(place: int, step: str) -> str:
    """The words of its results, and after each `;` a step that leads to them. Or `!`, and why it is refused.

    The results are a tuple if they end in a space.
    """
    u = Unroller(place)
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        try:
            name, arguments, keywords = program.parts_of(step, u.read)
            results = _OPERATIONS[name](u, *arguments, **keywords)
            words = u.written(results) if isinstance(results, Tensor) else "".join(f"{u.written(x)} " for x in results)
        except (TypeError, AttributeError):
            return "!it is not supported with these arguments"
        except (ValueError, RuntimeError, IndexError) as error:  # the last two are PyTorch's words on shapes
            return f"!{error}"
    return ";".join([words, *u.steps])
