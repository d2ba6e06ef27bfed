"""The binding's constructor of named tuples does what Python's would."""

import sys
from typing import Any, NamedTuple

import pytest

from flash_ck import _C


@_C.with_native_constructor
class Triple(NamedTuple):
    first: Any
    second: Any
    third: Any = 3


def outcome(construct, *args, **kwargs):
    try:
        made = construct(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return type(made), made


@pytest.mark.parametrize("names", ["", "third", "third second", "first", "fourth"])
@pytest.mark.parametrize("positional", range(5))
@pytest.mark.parametrize("spelling", [sys.intern, str])
def test_any_arguments_give_the_same_tuple_or_error(positional, names, spelling):
    args, kwargs = range(positional), {spelling(name): name for name in names.split()}
    assert outcome(Triple, *args, **kwargs) == outcome(Triple.__new__, Triple, *args, **kwargs)


def test_no_reference_is_kept():
    value = object()
    before = sys.getrefcount(value)
    Triple(value, second=value)
    outcome(Triple, value, third=value)
    assert sys.getrefcount(value) == before
