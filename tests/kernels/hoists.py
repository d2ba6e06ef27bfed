"""Finds where LLVM 22 may miscompile a kernel for AMD.

Its structurizer hoists a free instruction out of an `else` that feeds a phi, and takes it that the `else` has one way
in. If it has more, the phi gets the other branch's value on the rest. llvm/llvm-project#183792 is a fault of this kind.
"""

import re
import subprocess

from flash_ck.rtc.toolchain import build, compilers, sources
from tests.toolchains import require_program

PRINT_ITS_INPUT = ("-mllvm", "-print-after=unify-loop-exits", "-mllvm", "-print-module-scope")


def _run(program, *arguments, given):
    command = [require_program(program), *arguments]
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True)


def _blocks(function):
    """Each one's predecessors, and its text."""
    found = re.findall(r"^(\S+):(.*)\n((?:  .*\n)+)", function, re.M)
    return {f"%{name}": (re.findall(r"%[^\s,]+", heading), text) for name, heading, text in found}


def _edges(value, function):
    """The blocks from which phis take it."""
    return set(re.findall(rf"\[ {re.escape(value)}, (\S+) \]", function))


def _unsafe(before, after):
    remaining = _blocks(after)
    for name, (ways_in, text) in _blocks(before).items():
        for line, value in re.findall(r"^  ((%\S+) = (?!phi).*)", text, re.M):
            if f"  {value} = " in remaining[name][1] or name not in _edges(value, before):
                continue
            if name not in (edges := _edges(value, after)) and edges != set(ways_in):
                yield line


def unsafe_hoists(source, target):
    """The instructions that are hoisted out of an `else`, and then reach their phi by other ways than led into that."""
    flags = [*compilers.Clang._FLAGS.split(), f"--offload-arch={target}", *build._recipe(source, target)[0]]
    flags += [f"-I{sources.ROOT / 'kernels'}", *PRINT_ITS_INPUT, "-w", "-S", "-", "-o", "-"]
    unsafe = []
    for module in re.split(r"^.*\*\*\* IR Dump.*$", _run("clang++-22", *flags, given=source).stderr, flags=re.M)[1:]:
        before = _run("opt-22", "-S", "-passes=instnamer", given=module).stdout
        after = _run("opt-22", "-S", "-passes=structurizecfg", given=before).stdout
        for functions in zip(before.split("\ndefine ")[1:], after.split("\ndefine ")[1:], strict=True):
            unsafe += _unsafe(*functions)
    return unsafe
