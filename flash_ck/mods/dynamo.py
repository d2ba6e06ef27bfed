"""What the recorder needs of torch.compile's tracer beyond being inlined by it."""

import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._dynamo.comptime import comptime
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

_CAN_FORBID_BREAKS = hasattr(torch._dynamo, "error_on_graph_break")
# A function that `comptime` runs sees the graph and its caller's variables, but can return nothing.
_found = threading.local()


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, but by marks on the function: a wrapper would cost as much as the function does."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def _note_start(context: Any) -> None:
    _found.start = context.get_local("first").as_proxy().node


def start_trace(first: Tensor) -> None:
    """Stand-ins that come before `first` in the graph belong to another trace."""
    comptime(_note_start)


def _note_missed_step(context: Any) -> None:
    node = inner = context.get_local("x").as_proxy().node
    steps: list[str] = []
    while inner.target is operator.abs or (inner.target is operator.getitem and isinstance(inner.args[1], int)):
        steps.insert(0, " ".join(map(str, (inner.target.__name__, *inner.args[1:]))))
        inner = inner.args[0]
    dtype = node.meta["example_value"].dtype
    is_stand_in = inner.target is torch.full and inner.kwargs.get("device") == "meta"
    _found.step = ""
    if inner is not node and is_stand_in and inner >= _found.start:
        _found.step = ";".join([str(inner.args[1]), *steps])
    elif node.target in (torch.tensor, torch._refs.tensor) and node.args and isinstance(node.args[0], int | float):
        _found.step = f"tensor {node.args[0]} dtype={dtype}"


@torch.compiler.assume_constant_result
def _noted_step() -> str:
    return _found.step


def missed_step(x: Tensor) -> str:
    """What made `x`, if it went straight into the graph, past any mode, as `abs`, unpacking and `torch.tensor` do.

    That is the last one's step; or a stand-in's number, and after each `;` a step that lacks its first operand.
    """
    comptime(_note_missed_step)
    return _noted_step()


def fits_int32(x: Any) -> bool:
    """Guarded, so that a graph is traced again when it no longer holds. An exported graph cannot be."""
    if torch.compiler.is_exporting():
        return statically_known_true(x >= -(2**31)) and statically_known_true(x < 2**31)
    return guard_or_false(x >= -(2**31)) and guard_or_false(x < 2**31)


class _EagerAtGraphBreak:
    """The tracer cannot resume inside a context that it does not know, so after a break all of it runs eagerly."""

    def __enter__(self) -> None: ...
    def __exit__(self, *_: Any) -> None: ...


def unbroken() -> Any:
    """A context that is compiled as a whole or not at all. torch 2.8 has no way to make a break in it an error."""
    return torch._dynamo.error_on_graph_break(True) if _CAN_FORBID_BREAKS else _EagerAtGraphBreak()
