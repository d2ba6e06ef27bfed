"""Writes a program out as the `struct Mods` of a kernel's Config: straight-line code over attention/mod_math.h."""

import functools
import math
from dataclasses import replace

import torch

from flash_ck.mods import program
from flash_ck.mods.expression import Kind, Node, in_order

TYPES = {Kind.BOOL: "bool", Kind.INT32: "int", Kind.INT64: "i64", Kind.FLOAT: "float"}
STORED_TYPES = {
    torch.bool: "u8",
    torch.uint8: "u8",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "float",
    torch.float64: "double",
}
# Any other primitive is a function of its own name in the namespace `mod`.
_FORMS = {
    "less": "{} < {}",
    "at_most": "{} <= {}",
    "equal": "{} == {}",
    "unequal": "{} != {}",
    "bit_and": "{} & {}",
    "bit_or": "{} | {}",
    "bit_xor": "{} ^ {}",
    "where": "{} ? {} : {}",
    "detach": "{}",
    "floor": "floor_of({})",
    **{name: f"fast_{name}({{}})" for name in ("exp2", "sqrt", "tanh")},
}
_INDICES = "int batch, int head, int query, int key, const Captured* captured"
# A kernel holds a copy of an inlined function for each score of a lane. At this size that takes 20 s to compile.
_MAX_INLINED_SIZE = 512
# About how many plain operations these are as long to compile as.
_SIZES = {
    "load": 6,
    "gradient_of": 12,
    "erf": 12,
    **dict.fromkeys(("floor_divide", "truncate_divide", "fmod", "power", "sin", "cos"), 24),
}


def literal(value: float, kind: Kind) -> str:
    if kind == Kind.FLOAT:
        value = torch.tensor(value, dtype=torch.float64, device="cpu").float().item()
        if math.isnan(value):
            return "mod::kNotANumber"
        return f"{value:.9}f" if math.isfinite(value) else "kInfinity" if value > 0 else "-kInfinity"
    if kind == Kind.BOOL:
        return str(value).lower()
    # The most negative integer is not a literal.
    return str(value) if abs(value) < 2**31 and kind == Kind.INT32 else f"{TYPES[kind]}({value % 2**64}ull)"


def expression(node: Node, operands: list[str], may_be_inexact: bool = False) -> str:
    if node.primitive in ("load", "gradient_of"):
        slot, dtype = node.detail
        # A plain argument is never negative where it counts, so it needs no wrapping.
        plain = [x.primitive == "argument" for x in node.operands]
        indices = [f"u32({name})" if is_plain else name for name, is_plain in zip(operands, plain, strict=True)]
        name = f"load<{STORED_TYPES[dtype]}>" if node.primitive == "load" else node.primitive
        return f"mod::{name}({', '.join([f'captured[{slot}]', *indices])})"
    if node.primitive == "cast":
        return f"mod::cast<{TYPES[node.kind]}>({operands[0]})"
    if node.primitive == "narrow":
        return f"mod::rounded_to<{STORED_TYPES[node.detail]}>({operands[0]})"
    if node.primitive == "divide" and may_be_inexact:
        dividend, divisor = operands
        if (constant := node.operands[1]).primitive == "constant" and 2**-126 <= abs(constant.detail) <= 2**126:
            return f"{dividend} * {literal(1 / constant.detail, Kind.FLOAT)}"
        return f"{dividend} * mod::reciprocal({divisor})"
    if node.primitive in _FORMS:
        return _FORMS[node.primitive].format(*operands)
    return f"mod::{node.primitive}({', '.join(operands)})"


def _inexact(nodes: list[Node]) -> set[Node]:
    """Those whose last bit does not matter: they follow the score, and are not about to be rounded to an integer."""
    following_score = {program.ARGUMENTS[0]}
    for node in nodes:
        if node.kind == Kind.FLOAT and not following_score.isdisjoint(node.operands):
            following_score.add(node)
    return following_score.difference(in_order(node for node in nodes if node.primitive in ("floor", "cast", "fmod")))


def function(declaration: str, results: list[Node], returned: str) -> list[str]:
    nodes = in_order(results)
    inexact = _inexact(nodes)
    names: dict[Node, str] = {}
    body: list[str] = []
    for node in nodes:
        if node.primitive in ("argument", "constant"):
            names[node] = node.detail if node.primitive == "argument" else literal(node.detail, node.kind)
        else:
            names[node] = f"x{len(body)}"
            value = expression(node, [names[x] for x in node.operands], node in inexact)
            declared = "float* const" if node.primitive == "gradient_of" else f"const {TYPES[node.kind]}"
            body.append(f"{declared} {names[node]} = {value};")
    body.append(f"return {returned.format(*(names[result] for result in results))};")
    size = len(body) + sum(_SIZES.get(node.primitive, 0) for node in nodes)
    qualifiers = "DEVICE" if size <= _MAX_INLINED_SIZE else "DEVICE_NO_INLINE"
    return [f"static {qualifiers} {declaration} {{", *(f"  {line}" for line in body), "}"]


@functools.lru_cache(maxsize=1024)
def device_source(mods: str) -> str:
    """The C++ of the `struct Mods` that computes `Attention.mods`; empty when there are none."""
    if not mods:
        return ""
    score, slope, visible, _, _, reads = program.parse(mods)
    members = []
    if score is not None and slope is not None:
        members.append("static constexpr bool kScore = true;")
        members += function(f"Dual score(float score, {_INDICES})", [score, slope], "{{{}, {}}}")
    if reads:
        pairs = [x for load, by_load in reads.items() for x in (replace(load, primitive="gradient_of"), by_load)]
        members.append(f"static constexpr int kReads = {len(reads)};")
        members += function(
            f"Reads<kReads> reads(float score, {_INDICES})", pairs, "{{{{" + "{{{}, {}}}, " * len(reads) + "}}}}"
        )
    if visible is not None:
        members.append("static constexpr bool kMask = true;")
        members += function(f"bool visible({_INDICES})", [visible], "{}")
    return "\n".join(["struct Mods : NoMods {", *(f"  {line}" for line in members), "};"])
