"""Lets a compiled graph write to views, such as `kv[1]` or `cache[:batch]`, in place.

PyTorch's functionalisation cuts such a view from its base again, by an offset that is wrong if the base does not start
its storage, and that Inductor reads as 0 if it is symbolic. So each op that writes has a twin, which takes the bases
whole and cuts the views itself. Only functionalisation calls it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

# What the twin is told of each view. `base` is a place among the bases, and `distance` is from its start, in bytes.
_CUT = {"base": "int", "dtype": "ScalarType", "shape": "SymInt[]", "strides": "SymInt[]", "distance": "SymInt"}


def _base_of(view: Any) -> Tensor:
    base = view._inference_mode_base if torch.is_inference_mode_enabled() else view._base
    return view if base is None else base


def _from_sizes(number: Any) -> Any:
    """The same number, worked out from the graph's sizes and not read from a tensor when the graph runs.

    No guard holds an input's own offset to what it was, so only the difference of two offsets can be trusted.
    """
    if isinstance(number, int):
        return number
    from torch.utils._sympy.interp import sympy_interp  # it brings in sympy
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    shapes, formula = number.node.shape_env, number.node.expr
    sizes = {symbol: shapes.create_symintnode(symbol, hint=None) for symbol in formula.free_symbols}
    return sympy_interp(PythonReferenceAnalysis, sizes, formula)


def _cut_of(view: Tensor, base: Tensor) -> list[Any]:
    distance = view.storage_offset() * view.itemsize - base.storage_offset() * base.itemsize
    return [view.dtype, list(view.shape), list(map(_from_sizes, view.stride())), _from_sizes(distance)]


def _real_view(base: Tensor, dtype: torch.dtype, shape: list[int], strides: list[int], distance: int) -> Tensor:
    offset = (base.storage_offset() * base.itemsize + distance) // dtype.itemsize
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, shape, strides)


def _fake_view(base: Tensor, dtype: torch.dtype, shape: list[int], strides: list[int], distance: int) -> Tensor:
    return base.new_empty_strided(shape, strides, dtype=dtype)


def _repair(written: Tensor, original: Tensor) -> None:
    """Where a graph still needs the old values, an op writes to a copy. Inductor makes that from the wrong offset."""
    if written.data_ptr() != original.data_ptr():
        written.view(original.dtype).copy_(original)  # torch 2.8 makes it in the dtype of the storage, too


@torch.library.custom_op("flash_ck::claim", mutates_args=("written",))
def _claim(written: Tensor, original: Tensor, after: Tensor | None) -> None:
    """Stands for a write that the op between two claims makes without declaring it.

    Of two inputs that share a storage, Inductor would let one op write to the first, and to a copy of the second.
    """
    _repair(written, original)


def _is_whole(view: Tensor, base: Tensor) -> bool:
    return view is base and isinstance(offset := base.storage_offset(), int) and offset == 0


def _are_inputs_in_one_storage(a: Any, b: Any) -> bool:
    """A view of another dtype passes for a base, but it is cut again after each write, and so cannot be claimed."""
    are_roots = a.is_base_tensor() and b.is_base_tensor()
    return are_roots and a.from_functional().untyped_storage() is b.from_functional().untyped_storage()


def _part(bases: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Each base once: those that the twin declares that it writes to, and those that must be claimed."""
    declared: list[Tensor] = []
    claimed: list[Tensor] = []
    for base in dict.fromkeys(bases):
        (claimed if any(_are_inputs_in_one_storage(base, other) for other in declared) else declared).append(base)
    return declared, claimed


def define_twin(
    name: str, parameters: list[str], returns: str, real: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """Gives the rule that functionalises the op `name` by way of its twin."""
    places = [place for place, parameter in enumerate(parameters) if "!" in parameter]
    cuts = [f"{kind} {part}_{place}" for place in places for part, kind in _CUT.items()]
    others = [parameter for place, parameter in enumerate(parameters) if place not in places]
    lists = ["Tensor(a!)[] declared", "Tensor[] originals", "Tensor[] claimed"]

    def on_views(kernel: Callable[..., Any], cut: Callable[..., Tensor], bases: list[Tensor], values: Any) -> Any:
        arguments = list(values[len(cuts) :])
        for n, place in enumerate(places):
            base, *layout = values[n * len(_CUT) : (n + 1) * len(_CUT)]
            arguments.insert(place, cut(bases[base], *layout))
        return kernel(*arguments)

    def run(declared: list[Tensor], originals: list[Tensor], claimed: list[Tensor], *values: Any) -> Any:
        for written, original in zip(declared, originals, strict=True):
            _repair(written, original)
        return on_views(real, _real_view, [*declared, *claimed], values)

    twin = torch.library.custom_op(
        f"{name}_views",
        run,
        mutates_args=("declared",),
        schema=f"({', '.join(lists + cuts + others)}) -> {returns}",
        tags=(torch.Tag.needs_exact_strides,),
    )
    twin.register_fake(lambda declared, _, claimed, *values: on_views(fake, _fake_view, [*declared, *claimed], values))

    def functionalise(mode: FunctionalTensorMode, op: Any, types: Any, values: Any, keywords: Any) -> Any:
        views = [values[place] for place in places]
        bases = [_base_of(view) for view in views]
        declared, claimed = _part(bases)
        if not claimed and all(map(_is_whole, views, bases)):
            return mode.__torch_dispatch__(op, types, values, keywords)

        numbers = {base: number for number, base in enumerate(declared + claimed)}
        arguments: list[Any] = [declared, declared, claimed]
        for view, base in zip(views, bases, strict=True):
            arguments += [numbers[base], *_cut_of(view, base)]
        arguments += [value for place, value in enumerate(values) if place not in places]

        for base in claimed:
            mode.__torch_dispatch__(torch.ops.flash_ck.claim.default, types, (base, base, None), {})
        results = mode.__torch_dispatch__(twin._opoverload, types, tuple(arguments), keywords)
        for base in claimed:
            mode.__torch_dispatch__(torch.ops.flash_ck.claim.default, types, (base, base, declared[0]), {})
        return results

    return functionalise
