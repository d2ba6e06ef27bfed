"""Typed scalar expressions over a few primitives: all that the interpreter and the device code have to know."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any


class Kind(IntEnum):
    """In the order of promotion."""

    BOOL = 0
    INT32 = 1
    INT64 = 2
    FLOAT = 3


@dataclass(frozen=True, eq=False)
class Node:
    """A primitive applied to operands. An argument, constant, load or narrowing says in `detail` which one it is."""

    primitive: str
    kind: Kind
    operands: tuple["Node", ...] = ()
    detail: Any = None

    def __add__(self, other: "Operand") -> "Node":
        return arithmetic("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return arithmetic("subtract", self, other)

    def __rsub__(self, other: "Operand") -> "Node":
        return arithmetic("subtract", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return arithmetic("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return real("divide", self, other)

    def __rtruediv__(self, other: "Operand") -> "Node":
        return real("divide", other, self)

    def __neg__(self) -> "Node":
        return arithmetic("negate", self)

    def __abs__(self) -> "Node":
        return arithmetic("absolute", self)

    def __lt__(self, other: "Operand") -> "Node":
        return compare("less", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return compare("less", other, self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Node | bool | int | float


def node(x: Operand) -> Node:
    if isinstance(x, Node):
        return x
    if isinstance(x, bool | float):
        return Node("constant", Kind.BOOL if isinstance(x, bool) else Kind.FLOAT, detail=x)
    if not (isinstance(x, int) and -(2**63) <= x < 2**63):
        raise ValueError(f"{x!r} is not a number of 64 bits or fewer")
    return Node("constant", Kind.INT32 if -(2**31) <= x < 2**31 else Kind.INT64, detail=x)


def cast(x: Operand, kind: Kind) -> Node:
    x = node(x)
    if x.kind == kind:
        return x
    if x.primitive == "constant" and x.kind < kind:
        return Node("constant", kind, detail=float(x.detail) if kind == Kind.FLOAT else int(x.detail))
    return Node("cast", kind, (x,))


def common_kind(*operands: Operand) -> Kind:
    return max(node(x).kind for x in operands)


def _promoted(least: Kind, operands: tuple[Operand, ...]) -> tuple[Node, ...]:
    kind = max(least, common_kind(*operands))
    return tuple(cast(x, kind) for x in operands)


def arithmetic(primitive: str, *operands: Operand) -> Node:
    nodes = _promoted(Kind.INT32, operands)
    return Node(primitive, nodes[0].kind, nodes)


def real(primitive: str, *operands: Operand) -> Node:
    return Node(primitive, Kind.FLOAT, _promoted(Kind.FLOAT, operands))


def compare(primitive: str, a: Operand, b: Operand) -> Node:
    return Node(primitive, Kind.BOOL, _promoted(Kind.BOOL, (a, b)))


def bitwise(primitive: str, a: Operand, b: Operand, least: Kind = Kind.BOOL) -> Node:
    nodes = _promoted(least, (a, b))
    if nodes[0].kind == Kind.FLOAT:
        raise ValueError("its operands must be bool or integer")
    return Node(primitive, nodes[0].kind, nodes)


def where(condition: Operand, a: Operand, b: Operand) -> Node:
    choices = _promoted(Kind.BOOL, (a, b))
    return Node("where", choices[0].kind, (cast(condition, Kind.BOOL), *choices))


def sign(x: Node) -> Node:
    return cast(where(x > 0, 1, where(x < 0, -1, 0)), x.kind)


def in_order(results: Iterable[Node]) -> list[Node]:
    """Every node that the results need, once, after its operands."""
    done: dict[Node, None] = {}
    pending = list(results)[::-1]
    while pending:
        if waiting := [operand for operand in pending[-1].operands if operand not in done]:
            pending += waiting[::-1]
        else:
            done[pending.pop()] = None
    return list(done)
