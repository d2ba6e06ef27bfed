"""Evaluates expressions on whole tiles, in PyTorch. Where PyTorch would raise, it does what mod_math.h does."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from flash_ck.mods.expression import Kind, Node, in_order

_SAME_NAME = """
    add subtract multiply divide absolute minimum maximum where floor
    exp2 expm1 log2 log1p sqrt sin cos sinh cosh tanh sigmoid erf
"""


def _quotient(rounding_mode: str) -> Callable[[Tensor, Tensor], Tensor]:
    def divide(a: Tensor, b: Tensor) -> Tensor:
        return torch.where(b == -1, -a, a.div(b.masked_fill((b == 0) | (b == -1), 1), rounding_mode=rounding_mode))

    return divide


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    """PyTorch's gives NaN where the quotient overflows."""
    return torch.fmod(a.double(), b.double())


_PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "negate": torch.neg,
    "power": torch.pow,
    "fmod": _fmod,
    "detach": torch.detach,
    "floor_divide": _quotient("floor"),
    "truncate_divide": _quotient("trunc"),
    "less": torch.lt,
    "at_most": torch.le,
    "equal": torch.eq,
    "unequal": torch.ne,
    "bit_and": torch.bitwise_and,
    "bit_or": torch.bitwise_or,
    "bit_xor": torch.bitwise_xor,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
}


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.is_floating_point() and dtype in (torch.int32, torch.int64):
        limit = -float(torch.iinfo(dtype).min)
        x = x.nan_to_num(-limit).clamp(-limit, limit * (1 - 2**-24))
    return x.to(dtype)


def positions_in(tensor: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    pairs = zip(indices, tensor.shape, strict=True)
    return tuple(torch.where(i < 0, i + size, i).clamp(0, size - 1) for i, size in pairs)


def evaluate(results: Sequence[Node], arguments: Mapping[str, Tensor], captured: Sequence[Tensor]) -> list[Tensor]:
    """The arguments broadcast against each other. Floats are computed in the score's dtype."""
    score = arguments["score"]
    dtypes = {Kind.BOOL: torch.bool, Kind.INT32: torch.int32, Kind.INT64: torch.int64, Kind.FLOAT: score.dtype}
    values: dict[Node, Tensor] = {}
    nodes = in_order(results)
    last_users = {operand: node for node in nodes for operand in node.operands if operand not in results}
    for node in nodes:
        operands = [values[operand] for operand in node.operands]
        for operand in set(node.operands):
            if last_users.get(operand) is node:
                del values[operand]  # each is as large as a tile
        if node.primitive == "argument":
            value = arguments[node.detail]
        elif node.primitive == "constant":
            value = score.new_tensor(node.detail, dtype=dtypes[node.kind])
        elif node.primitive == "load":
            tensor = captured[node.detail[0]]
            value = tensor[positions_in(tensor, operands)]
        elif node.primitive == "narrow":
            value = operands[0].to(node.detail)
        else:
            value = operands[0] if node.primitive == "cast" else _PRIMITIVES[node.primitive](*operands)
        values[node] = value if value.dtype == dtypes[node.kind] else _cast(value, dtypes[node.kind])
    return [values[result] for result in results]
