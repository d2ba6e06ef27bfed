import itertools
import struct
import subprocess

import pytest

from flash_ck import _C
from flash_ck.rtc.toolchain import sources
from tests.toolchains import require_host_compiler

STRUCTS = ["AttentionParams", "HopperParams", "CombineParams", "AppendParams"]


def layout(name):
    defaults, fields = _C.layout(name)
    return len(defaults), fields


@pytest.mark.parametrize("name", STRUCTS)
def test_fields_are_in_order_with_only_padding_between(name):
    size, fields = layout(name)
    for (_, offset, code), (_, following, next_code) in itertools.pairwise([*fields, ("end", size, fields[-1][2])]):
        assert 0 <= following - offset - struct.calcsize(code) < max(struct.calcsize(next_code), 8)


@pytest.mark.parametrize("name", STRUCTS)
def test_the_binding_was_built_from_this_header(name):
    size, fields = layout(name)
    lines = ['#include "params.h"', f"using P = flash_ck::{name};", f"static_assert(sizeof(P) == {size});"]
    for field, offset, code in fields:
        member = "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in field.split("."))[1:]
        lines.append(f"static_assert(__builtin_offsetof(P, {member}) == {offset});")
        lines.append(f"static_assert(sizeof(P{{}}.{member}) == {struct.calcsize(code)});")
    command = [require_host_compiler(), "-std=c++20", "-fsyntax-only", f"-I{sources.ROOT / 'kernels'}", "-xc++", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, f"rebuild with `pip install -e .`\n{result.stderr[:2000]}"


def test_formats_follow_the_types():
    codes = {name: code for name, _, code in _C.layout("HopperParams")[1]}
    names = ["attention.q.data", "attention.q.batch", "attention.captured.0.sizes.1", "attention.scale", "q"]
    assert [codes[name] for name in names] == ["P", "q", "i", "f", "128s"]


def test_an_unknown_struct_is_refused():
    with pytest.raises(ValueError, match="View"):
        _C.layout("View")
