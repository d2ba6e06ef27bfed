"""A compiler that is missing skips a test, with the reason. In CI, where all are installed, it fails the test."""

import os
import shutil

import pytest

from flash_ck.rtc.toolchain import compilers


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require_compiler(arch):
    """The compiler that `compile_kernel` will use for this target."""
    try:
        return compilers.compiler_for(arch)
    except compilers.CompilerNotFound as error:
        reason = str(error)
    missing(reason)


def use_amd_compiler(monkeypatch, name, arch):
    """Has "hiprtc" or "clang" do this test's compilations."""
    monkeypatch.setenv("FLASH_CK_AMD_COMPILER", name)
    return require_compiler(arch)


def require_program(*names):
    """The path of the first of these programs that is installed."""
    return next(filter(None, map(shutil.which, names)), None) or missing(f"none of {', '.join(names)} is on the PATH")


def require_host_compiler():
    return require_program("c++", "g++", "clang++", "clang++-22")
