"""Writes a mask function out for whole tiles: the `struct MaskBounds` of a lister, over attention/mod_bounds.h."""

import functools
import math

from flash_ck.mods import program, source
from flash_ck.mods.expression import Kind, Node, in_order
from flash_ck.rtc.pipelines.features import MaskFunction

_, _, _, _QUERY, _KEY = program.ARGUMENTS
_MAX_TERMS = 24  # on either side, where each holds four registers. The others may have any value
_MAX_STEPS = 256  # on intervals: more would take long to compile, and prove little
_GRAIN = 64  # no tile is worth having whose sides are below this

# Each is a function of its own name in the namespace `bounds`. Any other primitive is followed only on exact operands.
_ON_INTERVALS = """
    add subtract multiply negate absolute minimum maximum floor_divide truncate_divide shift_right floor
    less at_most equal unequal where
"""
_ON_BOOLS = ("bit_and", "bit_or")


def _followers(nodes: list[Node], argument: Node) -> set[Node]:
    found = {argument}
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def _step(node: Node, operands: list[str]) -> str:
    result = source.TYPES[node.kind]
    if node.primitive == "load":
        slot, dtype = node.detail
        return f"bounds::load<{result}, {source.STORED_TYPES[dtype]}>({', '.join([f'captured[{slot}]', *operands])})"
    if node.primitive == "cast":
        return f"bounds::cast<{result}>({operands[0]})"
    if node.primitive in _ON_INTERVALS.split() or (node.primitive in _ON_BOOLS and node.kind == Kind.BOOL):
        return f"bounds::{node.primitive}({', '.join(operands)})"
    value = source.expression(node, [f"{name}.least" for name in operands])
    exact = " && ".join(f"{name}.is_point()" for name in operands)
    return f"{exact} ? bounds::of<{result}>({value}) : bounds::any<{result}>()"


def _on_intervals(visible: Node, mixed: list[Node], terms: dict[str, list[Node]]) -> list[str]:
    """The body of the function. `mixed` are the nodes that follow both the query and the key."""
    names: dict[Node, str] = {}
    body: list[str] = []

    def name_of(node: Node) -> str:
        result = source.TYPES[node.kind]
        if node.primitive == "constant":
            return f"bounds::of<{result}>({source.literal(node.detail, node.kind)})"
        for side, own in terms.items():
            if node in own:
                return f"bounds::term<{result}>({side}[{own.index(node)}])"
        return names.get(node, f"bounds::any<{result}>()")

    for node in mixed:
        body.append(
            f"const Bounds<{source.TYPES[node.kind]}> x{len(body)} = {_step(node, [*map(name_of, node.operands)])};"
        )
        names[node] = f"x{len(body) - 1}"
    return [*body, f"return {name_of(visible)};"]


def _grain(nodes: list[Node], argument: Node) -> int:
    """The size of the blocks along this index by which the function looks a table up, or 0."""

    def divisor(index: Node) -> int:
        if index.primitive == "cast":
            return divisor(index.operands[0])
        if index.primitive not in ("floor_divide", "truncate_divide", "shift_right"):
            return 0
        token, by = index.operands
        if argument not in (token, *token.operands[: token.primitive == "cast"]) or by.primitive != "constant":
            return 0
        return 1 << by.detail % 32 if index.primitive == "shift_right" else by.detail

    size = math.gcd(*(divisor(index) for node in nodes if node.primitive == "load" for index in node.operands))
    return 0 if size % _GRAIN else size


@functools.lru_cache(maxsize=1024)
def mask_function(mods: str) -> MaskFunction | None:
    """Of `Attention.mods`, if they hold a `mask_mod`."""
    if not mods or (visible := program.parse(mods).visible) is None:
        return None
    nodes = in_order([visible])
    by_query, by_key = _followers(nodes, _QUERY), _followers(nodes, _KEY)
    mixed = [node for node in nodes if node in by_query and node in by_key]
    steps = mixed if len(mixed) <= _MAX_STEPS else []
    inputs = dict.fromkeys([*(operand for node in steps for operand in node.operands), visible])
    one_sided = [x for x in inputs if x.primitive != "constant" and not (x in by_query and x in by_key)]
    terms = {
        "of_queries": [x for x in one_sided if x not in by_key][:_MAX_TERMS],
        "of_keys": [x for x in one_sided if x in by_key][:_MAX_TERMS],
    }
    count = max(map(len, terms.values()))
    reads = {node.detail for node in nodes if node.primitive == "argument"}

    members = [
        f"static constexpr int kTerms = {count};",
        f"static constexpr bool kReadsHead = {str('head' in reads).lower()};",
    ]
    for token, own in zip(("query", "key"), terms.values(), strict=True):
        declaration = f"Terms<kTerms> {token}_terms(int batch, int head, int {token}, const Captured* captured)"
        members += source.function(declaration, own, "{{" + ", ".join(["bounds::ordered({})"] * len(own)) + "}}")
    members += [
        "static DEVICE Bounds<bool> visible(const Extremes* of_queries, const Extremes* of_keys, "
        "const Captured* captured) {",
        *(f"  {line}" for line in _on_intervals(visible, steps, terms)),
        "}",
    ]
    return MaskFunction(
        bounds="\n".join(["struct MaskBounds {", *(f"  {line}" for line in members), "};"]),
        terms=count,
        reads_batch="batch" in reads,
        reads_head="head" in reads,
        grain=(_grain(mixed, _QUERY), _grain(mixed, _KEY)),
        alone=program.parse(mods).score is None,
    )
