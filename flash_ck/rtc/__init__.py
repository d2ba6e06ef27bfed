"""Run-time compilation: a Problem has Solutions for a target, and a Solution has a source and a binary."""

from flash_ck.rtc.problem import Problem
from flash_ck.rtc.solution import Sizes, Solution
from flash_ck.rtc.toolchain.binary import Binary
from flash_ck.rtc.toolchain.compilers import CompileError, CompilerNotFound
from flash_ck.rtc.toolchain.kernel import Kernel, Parameter

__all__ = ["Binary", "CompileError", "CompilerNotFound", "Kernel", "Parameter", "Problem", "Sizes", "Solution"]
