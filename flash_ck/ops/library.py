"""How an `Attention` crosses the dispatcher, and when it need not."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from flash_ck.call import APPENDED, SCALARS, Attention
from flash_ck.checks import PLAIN_TENSORS
from flash_ck.ops import bounds, derivatives, views

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    int: "SymInt",
    int | None: "SymInt?",
    bool: "bool",
    float: "float",
    str: "str",
}
_CALL_SCHEMA = {name: _SCHEMA_TYPES[hint] for name, hint in get_type_hints(Attention).items()}

OPTIONAL_TENSORS = slice(SCALARS.stop, len(_CALL_SCHEMA) - 1)
_NAMED_TENSORS = SCALARS.start + OPTIONAL_TENSORS.stop - OPTIONAL_TENSORS.start

_PLAIN_TYPES = frozenset((*PLAIN_TENSORS, type(None)))


class Op:
    """An op that takes the fields of an `Attention`, and `arguments`. It and its kernels are called with
    `(call, *arguments)`."""

    def __init__(
        self,
        name: str,
        arguments: dict[str, str],
        returns: str,
        real: Callable[..., Any],
        fake: Callable[..., Any],
        mutates: tuple[str, ...] = (),
    ) -> None:
        kinds = {**_CALL_SCHEMA, **arguments, **{field: f"Tensor({field}!)" for field in mutates}}
        defaults = {field: default for field, default in APPENDED.items() if field in kinds}
        self.names = [*(field for field in kinds if field not in defaults), *defaults]  # in the schema's order
        self._defaults, self._own = defaults, tuple(arguments)
        self._order = [list(kinds).index(field) for field in self.names]
        parameters = [f"{kinds[x]} {x}" + (f"={defaults[x]!r}" if x in defaults else "") for x in self.names]
        schema, name = f"({', '.join(parameters)}) -> {returns}", f"flash_ck::{name}"
        real, fake = self._flat(real, checks_sizes=True), self._flat(fake, checks_sizes=False)
        self.op = torch.library.custom_op(name, real, mutates_args=mutates, schema=schema)
        self.op.register_fake(fake)
        derivatives.guard(self.op)
        if mutates:
            rule = views.define_twin(name, parameters, returns, real, fake)
            self.op.register_torch_dispatch(FunctionalTensorMode, rule)

    def __call__(self, call: Attention, *arguments: Any) -> Any:
        values = (*call, *arguments)
        derivatives.refuse_tangents((*values, *call.captured))
        return self.op(*[values[place] for place in self._order])

    def unflatten(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """`(call, *arguments)`. The dispatcher leaves out the last values, where they are their defaults."""
        given = self._defaults | dict(zip(self.names, values, strict=False))
        return Attention._make(map(given.__getitem__, Attention._fields)), *map(given.__getitem__, self._own)

    def _flat(self, kernel: Callable[..., Any], checks_sizes: bool) -> Callable[..., Any]:
        def flat(*values: Any) -> Any:
            call, *arguments = self.unflatten(values)
            if checks_sizes:
                bounds.check_sizes(call)
            results = kernel(call, *arguments)
            # Compilers want a tensor for every result, so an absent one has no elements.
            return results and tuple(values[0].new_empty(0, dtype=torch.uint8) if r is None else r for r in results)

        return flat


def tensors_of(call: Attention) -> tuple[Any, ...]:
    optional: Any = call[OPTIONAL_TENSORS]
    return (call.q, call.k, call.v, *optional, *call.captured)


def call_from(tensors: Sequence[Any], scalars: Sequence[Any]) -> Attention:
    """The inverse of `tensors_of` and `call[SCALARS]`."""
    fields = list(tensors[:_NAMED_TENSORS])
    fields[SCALARS.start : SCALARS.start] = scalars
    fields.append(list(tensors[_NAMED_TENSORS:]))
    return Attention(*fields)


def prepare_to_write(*written: Tensor | None) -> None:
    """Comes before a write to a caller's tensors that something may be tracing."""
    if torch.compiler.is_dynamo_compiling():
        from flash_ck.ops.interleaved import pin_offsets  # it brings in torch's compiler

        for tensor in written:
            if tensor is not None:
                pin_offsets(tensor)


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether anything traces or watches every call."""
    return bool(
        is_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _get_tracing_state()
        or is_transformed()
    )


def are_plain(tensors: Iterable[Tensor | None]) -> bool:
    return _PLAIN_TYPES.issuperset(map(type, tensors))


def are_observed(tensors: Sequence[Any]) -> bool:
    """The first is never None."""
    return is_watched() or tensors[0].is_meta or not are_plain(tensors)


def is_observed(call: Attention, others: Iterable[Tensor | None] = ()) -> bool:
    """Whether anything traces or watches this one. If not, it can skip the dispatcher, which is dearer than it."""
    return is_compiling() or are_observed((*tensors_of(call), *others))  # torch 2.8 cannot compile `tensors_of`
