"""The derivatives of an expression, by the score and by what it loads. Kinks are treated as PyTorch does."""

import math
from collections.abc import Callable

from flash_ck.mods.expression import Kind, Node, compare, in_order, node, real, sign, where

_ZERO, _ONE = node(0.0), node(1.0)


def _share(wins: Node, loses: Node) -> Node:
    return where(wins, 1.0, where(loses, 0.0, 0.5))


# For each operand, the partial derivative of the result y, given y and the operands. Other primitives are flat.
_PARTIALS: dict[str, Callable[..., tuple[Node | float, ...]]] = {
    "add": lambda y, a, b: (_ONE, _ONE),
    "subtract": lambda y, a, b: (_ONE, -1.0),
    "multiply": lambda y, a, b: (b, a),
    "divide": lambda y, a, b: (1 / b, -y / b),
    "negate": lambda y, x: (-1.0,),
    "absolute": lambda y, x: (sign(x),),
    "minimum": lambda y, a, b: (_share(a < b, b < a), _share(b < a, a < b)),
    "maximum": lambda y, a, b: (_share(a > b, b > a), _share(b > a, a > b)),
    "power": lambda y, a, b: (
        where(compare("equal", b, 0), 0, b * real("power", a, b - 1)),
        where(compare("equal", a, 0), 0, y * (real("log2", a) * math.log(2))),
    ),
    "fmod": lambda y, a, b: (_ONE, (y - a) / b),
    "narrow": lambda y, x: (_ONE,),
    "expm1": lambda y, x: (real("exp2", x * math.log2(math.e)),),
    "log1p": lambda y, x: (1 / (x + 1),),
    "sinh": lambda y, x: (real("cosh", x),),
    "cosh": lambda y, x: (real("sinh", x),),
    "exp2": lambda y, x: (y * math.log(2),),
    "log2": lambda y, x: (math.log2(math.e) / x,),
    "sqrt": lambda y, x: (0.5 / y,),
    "sin": lambda y, x: (real("cos", x),),
    "cos": lambda y, x: (-real("sin", x),),
    "tanh": lambda y, x: (1 - y * y,),
    "sigmoid": lambda y, x: (y - y * y,),
    "erf": lambda y, x: (2 / math.sqrt(math.pi) * real("exp2", x * x * -math.log2(math.e)),),
}


def _chained(partial: Node, slope: Node) -> Node:
    if partial is _ONE or slope is _ONE:
        return slope if partial is _ONE else partial
    # What does not move has no slope, even where the partial is infinite, as in sqrt(relu(score)).
    return where(compare("equal", slope, 0), 0, partial * slope) if slope.primitive == "where" else partial * slope


def slope_of(result: Node, score: Node) -> Node:
    """In forward mode."""
    slopes = {score: _ONE}
    for y in in_order([result]):
        if y.kind != Kind.FLOAT or not any(x in slopes for x in y.operands):
            continue
        if y.primitive == "where":
            condition, a, b = y.operands
            slopes[y] = where(condition, slopes.get(a, _ZERO), slopes.get(b, _ZERO))
        elif y.primitive in _PARTIALS:
            partials = zip(y.operands, _PARTIALS[y.primitive](y, *y.operands), strict=True)
            first, *others = (_chained(node(partial), slopes[x]) for x, partial in partials if x in slopes)
            slopes[y] = sum(others, first)
    return slopes.get(result, _ZERO)


def slopes_by_loads(result: Node) -> dict[Node, Node]:
    """In reverse mode, since there may be many. A load that the result does not follow smoothly is left out."""
    slopes = {result: _ONE}
    for y in reversed(in_order([result])):
        if y not in slopes or y.kind != Kind.FLOAT:
            continue
        shares = []
        if y.primitive == "where":
            condition, a, b = y.operands
            shares = [(a, where(condition, slopes[y], 0.0)), (b, where(condition, 0.0, slopes[y]))]
        elif y.primitive in _PARTIALS:
            partials = zip(y.operands, _PARTIALS[y.primitive](y, *y.operands), strict=True)
            shares = [(x, _chained(node(partial), slopes[y])) for x, partial in partials]
        for x, share in shares:
            slopes[x] = slopes[x] + share if x in slopes else share
    return {x: slope for x, slope in slopes.items() if x.primitive == "load"}
