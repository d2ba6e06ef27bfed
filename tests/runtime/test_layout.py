import itertools
import struct
import subprocess

import pytest

from flash_ck import _C
from flash_ck.rtc import sources
from tests.toolchains import require_host_compiler

STRUCTS = ["AttentionParams", "HopperParams", "CombineParams", "AppendParams"]


def check_syntax(*arguments, source=None):
    command = [require_host_compiler(), "-std=c++20", "-fsyntax-only", *arguments]
    return subprocess.run(command, input=source, capture_output=True, text=True)


@pytest.mark.parametrize("name", STRUCTS)
def test_fields_are_in_order_and_apart(name):
    size, fields = _C.layout(name)
    for (_, offset, code), (_, following, _) in itertools.pairwise([*fields, ("end", size, "")]):
        assert offset + struct.calcsize(code) <= following


@pytest.mark.parametrize("name", STRUCTS)
def test_the_binding_was_built_from_this_header(name):
    size, fields = _C.layout(name)
    lines = ['#include "params.h"', f"using P = flash_ck::{name};", f"static_assert(sizeof(P) == {size});"]
    for field, offset, code in fields:
        member = "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in field.split("."))[1:]
        lines.append(f"static_assert(__builtin_offsetof(P, {member}) == {offset});")
        lines.append(f"static_assert(sizeof(P{{}}.{member}) == {struct.calcsize(code)});")
    result = check_syntax(f"-I{sources.ROOT / 'kernels'}", "-xc++", "-", source="\n".join(lines))
    assert result.returncode == 0, f"rebuild with `pip install -e .`\n{result.stderr[:2000]}"


def test_formats_follow_the_types():
    codes = {name: code for name, _, code in _C.layout("HopperParams")[1]}
    names = ["attention.q.data", "attention.q.batch", "attention.captured.0.sizes.1", "attention.scale", "q"]
    assert [codes[name] for name in names] == ["P", "q", "i", "f", "128s"]


def test_an_unknown_struct_is_refused():
    with pytest.raises(ValueError, match="View"):
        _C.layout("View")


def test_a_field_that_is_not_listed_stops_the_build(tmp_path, request):
    csrc = request.config.rootpath / "csrc"
    header = (csrc / "kernels/params.h").read_text()
    (tmp_path / "params.h").write_text(header.replace("struct Sequences {", "struct Sequences { int unlisted;"))
    result = check_syntax(f"-I{tmp_path}", f"-I{csrc}", csrc / "binding/layout.cpp")
    assert "missing from binding/fields.h" in result.stderr
