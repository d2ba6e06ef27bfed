"""Knows a function that was traced before, if its bytecode shows all that it can read.

Such a function applies operators to its arguments and to names: globals, closure cells and defaults, which hold
numbers, tensors or more such functions. Every name is read again at each call. Any other function has no key, and is
simply run again.
"""

import dis
import functools
import re
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor

from flash_ck.checks import PLAIN_TENSORS

# None of these reaches an attribute, or leaves anything behind. One that a later Python adds is not trusted.
_HARMLESS = re.compile(
    r"RESUME|NOP|NOT_TAKEN|EXTENDED_ARG|COPY|SWAP|COPY_FREE_VARS|POP_TOP|PUSH_NULL|RETURN_(VALUE|CONST)"
    r"|(LOAD|STORE)_FAST\w*|LOAD_(CONST|SMALL_INT|DEREF|GLOBAL)|BUILD_TUPLE|UNPACK_SEQUENCE|PRECALL|CALL|CALL_FUNCTION"
    r"|BINARY_\w+|UNARY_\w+|COMPARE_OP|TO_BOOL|(POP_)?JUMP_\w+"
)
_CONSTANTS = (int, bool, float, type(None))
_MAX_FUNCTIONS = 16  # a function may name itself


@functools.lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> tuple[str, ...] | None:
    """None if it may read more than names. Only LOAD_GLOBAL, of the harmless instructions, uses `co_names`."""
    return code.co_names if all(_HARMLESS.fullmatch(x.opname) for x in dis.get_instructions(code)) else None


def _named_by(function: Any) -> list[Any] | None:
    if (names := _globals_of(function.__code__)) is None or function.__kwdefaults__:
        return None
    values = list(function.__defaults__ or ())
    try:
        for cell in function.__closure__ or ():
            values.append(cell.cell_contents)
        for name in names:
            values.append((function.__globals__ if name in function.__globals__ else function.__builtins__)[name])
    except (ValueError, KeyError):  # it is not bound yet
        return None
    return values


def key_of(*mods: Any) -> tuple[tuple[Any, ...] | None, dict[int, Tensor]]:
    """All that decides their program, if they only look their tensors up; and those tensors, by place in the key."""
    key: list[Any] = []
    tensors: dict[int, Tensor] = {}
    places: dict[int, int] = {}  # by `id`, since two names for one tensor share its slot
    values, functions = list(mods), 0
    for value in values:  # which grows as functions are met
        kind = type(value)
        if kind in PLAIN_TENSORS and not value.requires_grad and value.numel():
            tensors[place := places.setdefault(id(value), len(key))] = value
            key.append((place, value.dtype, value.dim(), value.device))
        elif kind in _CONSTANTS or value is abs:
            key.append(repr(value))  # Python holds 1, 1.0 and True to be equal
        elif kind is FunctionType and functions < _MAX_FUNCTIONS and (named := _named_by(value)) is not None:
            key.append((value.__code__, len(named)))
            values += named
            functions += 1
        else:
            return None, tensors
    return tuple(key), tensors
