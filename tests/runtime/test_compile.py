import logging
import os
import re
import subprocess

import pytest

from flash_ck.rtc.toolchain import compilers, libraries, sources
from flash_ck.rtc.toolchain.build import compile_kernel
from tests.toolchains import require_compiler, require_program, use_amd_compiler

pytestmark = pytest.mark.usefixtures("cache_folder")

SOURCE = """
#include "pipelines/tiny.h"
extern "C" __attribute__((global)) void tiny(int* data) { run(data); }
#if defined(__CUDA_ARCH__)
__attribute__((device)) int flash_ck_shared_bytes = 4 * kShared;
#endif
"""
HEADERS = {
    "arch/size.h": "#pragma once\nconstexpr int kShared = 300;\n",
    "pipelines/unused.h": "#error not included\n",
    "pipelines/tiny.h": """
        #pragma once
        #include "arch/size.h"
        __attribute__((device)) inline void run(auto* data) {
          __attribute__((shared)) volatile int shared[kShared];
          volatile int scratch[100];
          shared[data[0]] = scratch[data[1]] = 1;
          data[0] = shared[data[2]] + scratch[data[3]];
        }
    """,
}


@pytest.fixture(autouse=True)
def kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "ROOT", tmp_path)
    monkeypatch.delenv("FLASH_CK_AMD_COMPILER", raising=False)
    for name, text in HEADERS.items():
        path = tmp_path / "kernels" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "kernels"


@pytest.fixture
def builds(caplog, monkeypatch):
    """Counts the compilations so far."""
    monkeypatch.setattr(logging.getLogger("flash_ck"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("flash_ck"), "propagate", False)
    caplog.set_level(logging.INFO, "flash_ck")
    return lambda: sum(" built " in message for message in caplog.messages)


@pytest.fixture
def remove_compilers(monkeypatch):
    def remove():
        monkeypatch.setattr(compilers, "_instance", lambda kind: kind())
        monkeypatch.setattr(libraries, "find", lambda name: None)
        monkeypatch.setenv("PATH", "/nonexistent")
        monkeypatch.setenv("ROCM_PATH", "/nonexistent")

    return remove


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_nvrtc_reports_resources(arch):
    require_compiler(arch)
    binary = compile_kernel(SOURCE, arch)
    assert binary.code.startswith(b"\x7fELF")
    assert (binary.shared_bytes, binary.scratch_bytes) == (1200, 400)
    assert binary.registers > 0 and "spill stores" in binary.log


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("compiler", ["hiprtc", "clang"])
def test_amd_resources_are_those_that_readelf_shows(compiler, arch, monkeypatch, tmp_path):
    use_amd_compiler(monkeypatch, compiler, arch)
    binary = compile_kernel(SOURCE, arch)
    assert binary.shared_bytes == 1200 and binary.scratch_bytes >= 400
    (tmp_path / "code").write_bytes(binary.code)
    readelf = require_program("llvm-readelf-22", "llvm-readelf")
    notes = dict(re.findall(r"\.(\w+): +(\S+)", subprocess.getoutput(f"{readelf} --notes '{tmp_path}/code'")))
    assert notes["target"].endswith(arch)
    assert (binary.registers, binary.scratch_bytes) == (
        int(notes["vgpr_count"]),
        int(notes["private_segment_fixed_size"]),
    )


def test_clang_stands_in_for_a_hiprtc_that_lacks_the_target(monkeypatch):
    use_amd_compiler(monkeypatch, "clang", "gfx950")
    use_amd_compiler(monkeypatch, "hiprtc", "gfx942")
    monkeypatch.delenv("FLASH_CK_AMD_COMPILER")
    assert compilers.compiler_for("gfx942").name == "hipRTC"
    assert compile_kernel(SOURCE, "gfx950").shared_bytes == 1200


@pytest.mark.parametrize("compiler, arch", [("hiprtc", "gfx942"), ("clang", "gfx942"), ("clang", "sm_80")])
def test_an_error_carries_the_compiler_s_log(compiler, arch, monkeypatch):
    use_amd_compiler(monkeypatch, compiler, arch)
    with pytest.raises(compilers.CompileError, match="not included"):
        compile_kernel('#include "pipelines/unused.h"', arch)


@pytest.mark.parametrize("arch", ["gfx9999", "sm_999"])
def test_an_unknown_target_is_refused_before_any_compiler_sees_it(arch):
    with pytest.raises(compilers.CompilerNotFound, match=arch):
        compile_kernel(SOURCE, arch)


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(ValueError, match="arch"):
        compile_kernel(SOURCE, "../gfx942")
    monkeypatch.setenv("FLASH_CK_AMD_COMPILER", "gcc")
    with pytest.raises(ValueError, match="FLASH_CK_AMD_COMPILER"):
        compile_kernel(SOURCE, "gfx942")


def test_a_kernel_is_rebuilt_when_and_only_when_its_inputs_change(kernels, builds, monkeypatch):
    compiler = require_compiler("sm_80")
    first = compile_kernel(SOURCE, "sm_80")
    (kernels / "pipelines/unused.h").write_text("")
    assert compile_kernel(SOURCE, "sm_80") == first and builds() == 1

    header = kernels / "arch/size.h"
    before = header.stat()
    header.write_text(HEADERS["arch/size.h"].replace("300", "500"))
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert compile_kernel(SOURCE, "sm_80").shared_bytes == 2000 and builds() == 2

    assert "sm_86" in compile_kernel(SOURCE, "sm_86").log and builds() == 3

    monkeypatch.setattr(compiler, "identity", "a later release")
    assert compile_kernel(SOURCE, "sm_80").shared_bytes == 2000 and builds() == 4


@pytest.mark.parametrize("arch, remedy", [("sm_80", "nvidia-cuda-nvrtc"), ("gfx942", "ROCM_PATH")])
def test_without_a_compiler_the_cache_serves_and_a_miss_gives_the_remedy(arch, remedy, remove_compilers):
    require_compiler(arch)
    prebuilt = compile_kernel(SOURCE, arch)
    remove_compilers()
    assert compile_kernel(SOURCE, arch) == prebuilt
    with pytest.raises(compilers.CompilerNotFound, match=remedy):
        compile_kernel(SOURCE + "// another", arch)


@pytest.mark.parametrize(("arch", "built"), [("sm_103", 100), ("sm_121", 120), ("sm_110", None), ("sm_100a", None)])
def test_an_older_nvrtc_builds_for_an_earlier_gpu_of_the_same_family(monkeypatch, arch, built):
    compiler = require_compiler("sm_120")
    monkeypatch.setattr(compiler, "_archs", [80, 86, 89, 90, 101, 120] + [100] * (arch != "sm_100a"))  # as 12.8 has
    assert compiler.supports(arch) == bool(built)
    if built:
        assert f"for 'sm_{built}'" in compiler.compile('extern "C" __global__ void f() {}', {}, arch, ["-Xptxas=-v"])[1]
