"""The PyTorch operations that a mod may use, by name and with PyTorch's parameters, in terms of the primitives."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from flash_ck.mods.expression import (
    Kind,
    Node,
    Operand,
    arithmetic,
    bitwise,
    cast,
    common_kind,
    compare,
    node,
    real,
    sign,
    where,
)

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CASTS = {torch.bool: Kind.BOOL, torch.int32: Kind.INT32, torch.int64: Kind.INT64} | dict.fromkeys(_FLOATS, Kind.FLOAT)
_LOADS = _CASTS | dict.fromkeys((torch.int8, torch.uint8, torch.int16), Kind.INT32)
_MAX_UNROLLED_POWER = 64


def _load(slot: int, dtype: torch.dtype, *indices: Operand) -> Node:
    if dtype not in _LOADS:
        raise ValueError(f"a captured tensor must not have dtype {dtype}")
    if any(node(index).kind not in (Kind.INT32, Kind.INT64) for index in indices):
        raise ValueError("an index must be an integer")
    return Node("load", _LOADS[dtype], tuple(map(node, indices)), (slot, dtype))


def _to(x: Operand, like: Node | torch.dtype | None = None, dtype: torch.dtype | None = None, **_: Any) -> Node:
    target = dtype or like or node(x)
    if isinstance(target, Node):
        return cast(x, target.kind)
    if target not in _CASTS:
        raise ValueError(f"it gives {target}, and not bool, int32, int64 or a float")
    x = cast(x, _CASTS[target])
    return Node("narrow", x.kind, (x,), target) if target in (torch.float16, torch.bfloat16) else x


def _full_like(x: Node, fill_value: Operand, dtype: torch.dtype | None = None, **_: Any) -> Node:
    return _to(fill_value, x, dtype)


def _new_full(x: Node, size: tuple[()], fill_value: Operand, dtype: torch.dtype | None = None, **_: Any) -> Node:
    return _to(fill_value, x, dtype)


def _keeping_bool(primitive: str, input: Operand, other: Operand) -> Node:
    """Two bools add and multiply to a bool."""
    return cast(arithmetic(primitive, input, other), common_kind(input, other))


def _add(input: Operand, other: Operand, alpha: float | None = None) -> Node:
    return _keeping_bool("add", input, other if alpha is None else node(other) * alpha)


def _subtract(input: Operand, other: Operand, alpha: float | None = None) -> Node:
    return node(input) - (other if alpha is None else node(other) * alpha)


def _floor(x: Node) -> Node:
    return real("floor", x) if x.kind == Kind.FLOAT else x


def _trunc(x: Node) -> Node:
    return where(x < 0, -_floor(-x), _floor(x))


def _round(x: Node) -> Node:
    """Ties go to the even neighbour."""
    if x.kind != Kind.FLOAT:
        return x
    below, even = _floor(x), 2 * _floor(x * 0.5 + 0.5)
    return where(x - below < 0.5, below, where(x - below > 0.5, below + 1, even))


def _divide(input: Operand, other: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None and common_kind(input, other) != Kind.FLOAT:
        return arithmetic({"floor": "floor_divide", "trunc": "truncate_divide"}[rounding_mode], input, other)
    if rounding_mode == "floor":
        return _floor_divide(cast(input, Kind.FLOAT), cast(other, Kind.FLOAT))
    quotient = node(input) / other
    return quotient if rounding_mode is None else {"trunc": _trunc}[rounding_mode](quotient)


def _signs_differ(rest: Node, divisor: Operand) -> Node:
    return where(rest < 0, node(divisor) > 0, where(rest > 0, node(divisor) < 0, False))


def _floor_divide(input: Node, other: Node) -> Node:
    """By way of the exact remainder, since a quotient may round up to an integer: 1 // 0.1 is 9."""
    rest = real("fmod", input, other)
    quotient = _round((input - rest) / other) - _signs_differ(rest, other)
    return where(compare("equal", other, 0), _floor(input / other), Node("detach", Kind.FLOAT, (quotient,)))


def _fmod(input: Operand, other: Operand) -> Node:
    if common_kind(input, other) == Kind.FLOAT:
        return real("fmod", input, other)
    return input - _divide(input, other, "trunc") * other


def _remainder(input: Operand, other: Operand) -> Node:
    if common_kind(input, other) != Kind.FLOAT:
        return input - _divide(input, other, "floor") * other
    rest = real("fmod", input, other)
    return where(_signs_differ(rest, other), rest + other, rest)


def _power(input: Operand, exponent: Operand) -> Node:
    kind = max(common_kind(input, exponent), Kind.INT32)
    if not isinstance(exponent, Node) and abs(exponent) <= _MAX_UNROLLED_POWER and exponent == int(exponent):
        if exponent < 0:
            return _power(1 / node(input), -exponent)
        if exponent < 2:
            return cast(input if exponent else 1, kind)
        root = _power(cast(input, kind), int(exponent) // 2)
        return root * root * input if exponent % 2 else root * root
    if kind != Kind.FLOAT:
        if input != 2:
            raise ValueError("an integer's power must be a small constant, unless the base is 2; make one a float")
        return bitwise("shift_left", 1, exponent, kind)
    if not isinstance(input, Node) and 0 < input < math.inf and input != 1:
        return real("exp2", node(exponent) * math.log2(input))
    if exponent in (0.5, -0.5):
        return real("sqrt", input) if exponent == 0.5 else 1 / real("sqrt", input)
    return real("power", input, exponent)


def _bounded(x: Node, bound: Operand, passes: Node) -> Node:
    """A bound that is NaN is the result."""
    return where(bitwise("bit_or", passes, compare("unequal", bound, bound)), bound, x)


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else _bounded(x, min, x < min)
    return x if max is None else _bounded(x, max, x > max)


def _exp(x: Node) -> Node:
    return real("exp2", x * math.log2(math.e))


def _softplus(x: Node, beta: float = 1.0, threshold: float = 20.0) -> Node:
    return where(x * beta > threshold, x, real("log1p", _exp(x * beta)) / beta)


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        # 1 + tanh would cancel, and the cube overflow where the gate has long been flat.
        near = _clamp(x, -16, 16)
        return x * real("sigmoid", math.sqrt(8 / math.pi) * (near + 0.044715 * near * near * near))
    if approximate != "none":
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return 0.5 * x * (1 + real("erf", x * math.sqrt(0.5)))


def _not_in_place(result: Node, inplace: bool) -> Node:
    if inplace:
        raise ValueError("inplace must be False")
    return result


def _logical(primitive: str, input: Operand, other: Operand) -> Node:
    return bitwise(primitive, cast(input, Kind.BOOL), cast(other, Kind.BOOL))


def _swapped(function: Callable[..., Node]) -> Callable[..., Node]:
    return lambda input, other: function(other, input)


# What Python's operators call. Each also has a reflected form, `__rsub__`, and an augmented one, `__isub__`.
_OPERATORS: dict[str, Callable[..., Node]] = {
    "add": _add,
    "sub subtract": _subtract,
    "mul multiply": partial(_keeping_bool, "multiply"),
    "truediv div divide true_divide": _divide,
    "floordiv floor_divide": partial(_divide, rounding_mode="floor"),
    "mod remainder": _remainder,
    "pow": _power,
    "and bitwise_and": partial(bitwise, "bit_and"),
    "or bitwise_or": partial(bitwise, "bit_or"),
    "xor bitwise_xor": partial(bitwise, "bit_xor"),
    "lshift bitwise_left_shift": partial(bitwise, "shift_left", least=Kind.INT32),
    "rshift bitwise_right_shift": partial(bitwise, "shift_right", least=Kind.INT32),
}

_FUNCTIONS: dict[str, Callable[..., Node]] = {
    "lt less": partial(compare, "less"),
    "le less_equal": partial(compare, "at_most"),
    "gt greater": _swapped(partial(compare, "less")),
    "ge greater_equal": _swapped(partial(compare, "at_most")),
    "eq": partial(compare, "equal"),
    "ne not_equal": partial(compare, "unequal"),
    "isnan": lambda x: compare("unequal", x, x),
    "isinf": lambda x: compare("equal", abs(x), math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
    "logical_and": partial(_logical, "bit_and"),
    "logical_or": partial(_logical, "bit_or"),
    "logical_xor": partial(_logical, "bit_xor"),
    "logical_not": partial(_logical, "bit_xor", True),
    "invert bitwise_not": lambda x: bitwise("bit_xor", x, True if x.kind == Kind.BOOL else -1),
    "where": lambda condition, input, other: where(condition, input, other),
    "where_method": lambda x, condition, other: where(condition, x, other),
    "masked_fill": lambda x, mask, value: where(mask, cast(value, x.kind), x),
    "min minimum": partial(_keeping_bool, "minimum"),
    "max maximum": partial(_keeping_bool, "maximum"),
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "neg negative": lambda x: -x,
    "abs absolute": abs,
    "sign sgn": sign,
    "fmod": _fmod,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": _trunc,
    "round": _round,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / real("sqrt", x),
    "exp": _exp,
    "log": lambda x: real("log2", x) * math.log(2),
    "log10": lambda x: real("log2", x) * math.log10(2),
    "tan": lambda x: real("sin", x) / real("cos", x),
    **{name: partial(real, name) for name in ("exp2", "expm1", "log2", "log1p", "sqrt", "sigmoid", "erf")},
    **{name: partial(real, name) for name in ("sin", "cos", "sinh", "cosh", "tanh")},
    "relu": lambda x, inplace=False: _not_in_place(where(compare("at_most", x, 0), 0, x), inplace),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: _not_in_place(
        where(x > 0, x, x * negative_slope), inplace
    ),
    "silu": lambda x, inplace=False: _not_in_place(x * real("sigmoid", x), inplace),
    "softplus": _softplus,
    "log_sigmoid logsigmoid": lambda x: -_softplus(-x),
    "gelu": _gelu,
    "to type type_as tensor as_tensor": _to,
    "bool": lambda x: cast(x, Kind.BOOL),
    "int": lambda x: cast(x, Kind.INT32),
    "long": lambda x: cast(x, Kind.INT64),
    "float double": lambda x: cast(x, Kind.FLOAT),
    "half": partial(_to, dtype=torch.float16),
    "bfloat16": partial(_to, dtype=torch.bfloat16),
    "clone contiguous pos positive": lambda x: x,
    "detach": lambda x: Node("detach", x.kind, (x,)),
    "full_like": _full_like,
    "zeros_like": partial(_full_like, fill_value=0),
    "ones_like": partial(_full_like, fill_value=1),
    "new_full": _new_full,
    "new_zeros": partial(_new_full, fill_value=0),
    "new_ones": partial(_new_full, fill_value=1),
    "new_tensor": lambda x, data, dtype=None, **_: _to(data, x, dtype),
    "load": _load,
}

OPERATIONS = {name: function for names, function in (_OPERATORS | _FUNCTIONS).items() for name in names.split()}
OPERATIONS |= {f"r{name}": _swapped(function) for names, function in _OPERATORS.items() for name in names.split()}
IN_PLACE = {form.format(name): name for names in _OPERATORS for name in names.split() for form in ("i{}", "{}_")}
