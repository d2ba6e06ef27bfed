"""Builds the binding, and puts the kernel sources inside the package. The metadata is in pyproject.toml."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

FLAGS = "-std=c++20 -O2 -fPIC -fvisibility=hidden -DNDEBUG"


def write_if_changed(path: Path, content: bytes) -> None:
    """So that ninja builds again only what depends on a real change."""
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def member_lists(header: str) -> str:
    """C++ that visits each member of each struct of params.h by name, for want of reflection."""
    lines = ['#include <type_traits>\n#include "params.h"\nnamespace flash_ck::binding {']
    lines.append("template <class T>\nconstexpr void for_each_member(auto&& visit) {")
    for struct, body in re.findall(r"^struct (\w+) \{(.*?)^\};", re.sub(r"//.*", "", header), re.M | re.S):
        declarators = re.sub(r"static [^;]*;|\[.*?\]|=[^,;]*", "", body)
        visits = "".join(f' visit("{name}", &T::{name});' for name in re.findall(r"(\w+)\s*[,;]", declarators))
        lines.append(f"  if constexpr (std::is_base_of_v<{struct}, T>) {{{visits} }}")
    return "\n".join(["#pragma once", *lines, "}\n}\n"])


class BuildWithNinja(build_ext):
    """In a folder that lasts, which pip's own does not."""

    def build_extension(self, extension: Extension) -> None:
        folder = Path("build", f"binding-{sysconfig.get_config_var('SOABI')}")
        write_if_changed(folder / "fields.h", member_lists(Path("csrc/kernels/params.h").read_text()).encode())
        for header in (headers := Path(pybind11.get_include())).rglob("*.h"):  # pip installs them anew each time
            write_if_changed(folder / header.relative_to(headers), header.read_bytes())

        compiler = os.environ.get("CXX") or "c++"
        includes = shlex.join(f"-I{path}" for path in (folder, "csrc", "csrc/kernels", sysconfig.get_path("include")))
        flags = f"{FLAGS} {includes} {os.environ.get('CXXFLAGS', '')}"
        objects = {f"{folder}/{source}.o": source for source in extension.sources}
        rules = [
            f"builddir = {folder}",
            f"rule compile\n  command = {compiler} {flags} -MD -MF $out.d -c $in -o $out\n  depfile = $out.d",
            f"rule link\n  command = {compiler} -shared $in -ldl {os.environ.get('LDFLAGS', '')} -o $out",
            *(f"build {target}: compile {source}" for target, source in objects.items()),
            f"build {folder}/binding.so: link {' '.join(objects)}\n",
        ]
        write_if_changed(folder / "build.ninja", "\n".join(rules).encode())
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        path = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])  # a venv may not be active
        subprocess.run(["ninja", "-f", folder / "build.ninja", "-j", jobs], env=os.environ | {"PATH": path}, check=True)

        built = Path(self.get_ext_fullpath(extension.name))
        built.parent.mkdir(parents=True, exist_ok=True)
        built.unlink(missing_ok=True)  # a running process may have it mapped
        shutil.copy(folder / "binding.so", built)


class BuildWithKernelSources(build_py):
    """Kernels are compiled at run time, so their sources are part of the installed package."""

    def run(self) -> None:
        super().run()
        for folder in ("csrc/kernels", "csrc/simulator"):
            copy = Path(self.build_lib, "flash_ck", folder)
            shutil.rmtree(copy, ignore_errors=True)
            shutil.copytree(folder, copy)


if __name__ == "__main__":
    setup(
        ext_modules=[Extension("flash_ck._C", sorted(map(str, Path("csrc/binding").rglob("*.cpp"))))],
        cmdclass={"build_ext": BuildWithNinja, "build_py": BuildWithKernelSources},
    )
