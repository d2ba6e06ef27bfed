"""Builds a kernel's source with the host compiler, against the wave simulator's models of a target's instructions."""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from flash_ck.rtc.toolchain import cache, sources
from flash_ck.rtc.toolchain.compilers import CompileError, CompilerNotFound
from flash_ck.rtc.toolchain.log import logger
from flash_ck.rtc.toolchain.targets import Target

_SIMULATOR = sources.ROOT / "simulator"
_COMMON_FLAGS = ("-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off")
# -O1 runs within a third of -O2's time, and builds in half of it.
_KERNEL_FLAGS = ("-O1", "-fvisibility=hidden", "-fno-exceptions", "-Wno-psabi")


def _target_macros(target: Target) -> list[str]:
    """What the device compiler would define."""
    if target.vendor == "cuda":
        return [f"-D__CUDA_ARCH__={target.arch.removeprefix('sm_').rstrip('a')}0"]
    return [f"-D__{target.arch}__", f"-D__GFX{target.arch[3:-2]}__"]


@functools.cache
def _compiler() -> tuple[list[str], str]:
    """The command and its version."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise CompilerNotFound(
            f"the simulator needs a C++20 compiler, and {command[0]} was not found: install g++ or set CXX"
        )
    version = subprocess.run([*command, "--version"], capture_output=True, text=True, check=False).stdout
    return command, version


@functools.cache
def _own_sources() -> list[str]:
    return [path.read_text(encoding="utf-8") for path in sorted(_SIMULATOR.rglob("*")) if path.suffix in (".h", ".cpp")]


def _build(arguments: Sequence[str], source: str = "") -> Path:
    command, version = _compiler()
    # The user's flags come last, where they override ours.
    flags = [*command, *_COMMON_FLAGS, *arguments, *shlex.split(os.environ.get("FLASH_CK_SIM_FLAGS", ""))]

    def build(output: Path) -> None:
        start = time.perf_counter()
        includes = [f"-I{folder}" for folder in (_SIMULATOR / "models", _SIMULATOR, sources.ROOT / "kernels")]
        result = subprocess.run(
            [*flags, *includes, "-o", str(output)],
            input=source,
            capture_output=True,
            text=True,
            cwd=_SIMULATOR,
            check=False,
        )
        if result.returncode:
            raise CompileError(f"the simulator's build failed:\n{result.stderr}")
        logger.info("built for the simulator in %.1f s", time.perf_counter() - start)

    return cache.file("simulator", [version, *flags, source, *_own_sources(), *sources.headers(source).values()], build)


@functools.cache
def runtime() -> ctypes.CDLL:
    """The scheduler that all simulated kernels share, loaded where they will find it."""
    return ctypes.CDLL(str(_build(["-O2", "runtime.cpp", "arithmetic.cpp"])), mode=ctypes.RTLD_GLOBAL)


def build_kernel(source: str, target: Target) -> Path:
    """A shared object that exports `flash_ck_simulate`."""
    runtime()
    return _build([*_KERNEL_FLAGS, *_target_macros(target), "-x", "c++", "-"], source)


def compiler_version() -> str:
    return _compiler()[1].partition("\n")[0]
