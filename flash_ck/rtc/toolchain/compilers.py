"""NVRTC, hipRTC and clang behind one interface. None needs a GPU, and none holds the GIL while it works."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from flash_ck.rtc.toolchain import libraries


class CompilerNotFound(RuntimeError):
    """No compiler on this machine can build for the target. The message says how to get one."""


class CompileError(RuntimeError):
    """The compiler refused the source. The message holds its log."""


class Compiler(ABC):
    name: str
    identity: str  # differs between any two builds of a compiler, and not between two installations of one
    libraries: tuple[Path, ...] = ()  # that it runs from, each after those that it needs

    @abstractmethod
    def supports(self, arch: str) -> bool: ...

    @abstractmethod
    def compile(self, source: str, headers: Mapping[str, str], arch: str, flags: Sequence[str]) -> tuple[bytes, str]:
        """The code object and the log."""


def _open(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise CompilerNotFound(f"{path} does not load ({error})") from None


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


class _RuntimeCompiler(Compiler):
    """hipRTC copies NVRTC's interface, but for its prefix and the name of the result."""

    def __init__(self, prefix: str, result: str, *paths: Path) -> None:
        """`paths` are the libraries that the compiler would look for by name, and then the compiler."""
        self._prefix, self._result = prefix, result
        self.libraries = paths
        self._libraries = [_open(path) for path in paths]
        self.identity = " ".join([self.name, *(str(path.stat().st_size) for path in paths)])

    @abstractmethod
    def _target_flags(self, arch: str) -> list[str]: ...

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._libraries[-1], self._prefix + function)(*arguments):
            explain = getattr(self._libraries[-1], self._prefix + "GetErrorString")
            explain.restype = ctypes.c_char_p
            raise CompileError(f"{self._prefix}{function}: {explain(status).decode()}")

    def _get(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        if size.value:
            self._call(f"Get{what}", program, buffer)
        return buffer.raw[: size.value]

    def _log(self, program: ctypes.c_void_p) -> str:
        return self._get(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")

    def compile(self, source: str, headers: Mapping[str, str], arch: str, flags: Sequence[str]) -> tuple[bytes, str]:
        program = ctypes.c_void_p()
        texts, names = _strings(list(headers.values())), _strings(list(headers))
        self._call("CreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", len(headers), texts, names)
        try:
            options = [*self._target_flags(arch), *flags]
            self._call("CompileProgram", program, len(options), _strings(options))
            return self._get(program, self._result), self._log(program)
        except CompileError as error:
            raise CompileError(f"{self.name} failed for {arch} ({error}):\n{self._log(program)}") from None
        finally:
            self._call("DestroyProgram", ctypes.byref(program))


class Nvrtc(_RuntimeCompiler):
    name = "NVRTC"

    def __init__(self) -> None:
        if not (path := libraries.find("nvrtc")):
            raise CompilerNotFound("libnvrtc was not found")
        builtins = libraries.find_in(path.parent, "nvrtc-builtins")
        super().__init__("nvrtc", "CUBIN", *filter(None, [builtins, path]))
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        self._version = major.value, minor.value
        self.name = f"NVRTC {major.value}.{minor.value}"
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        self._archs = (ctypes.c_int * count.value)()
        self._call("GetSupportedArchs", self._archs)

    def supports(self, arch: str) -> bool:
        return self._nearest(arch) is not None

    def _nearest(self, arch: str) -> str | None:
        """A cubin also runs on the later minor versions of its GPU, so NVRTC 12.8 can serve sm_103 and sm_121."""
        if (number := int(arch.removeprefix("sm_").rstrip("af"))) in self._archs:
            return arch
        earlier = [known for known in self._archs if known // 10 == number // 10 and known < number]
        return f"sm_{min(earlier)}" if earlier and arch[-1].isdigit() else None

    def _target_flags(self, arch: str) -> list[str]:
        # NVRTC's own cache would start the CUDA driver, and leave ptxas's report out of the log.
        return [f"--gpu-architecture={self._nearest(arch)}", *(["--no-cache"] if self._version >= (12, 9) else [])]


class Hiprtc(_RuntimeCompiler):
    name = "hipRTC"

    def __init__(self) -> None:
        if not (path := libraries.find("hiprtc")):
            raise CompilerNotFound("libhiprtc was not found")
        if not (comgr_path := libraries.find_in(path.parent, "amd_comgr") or libraries.find("amd_comgr")):
            raise CompilerNotFound(f"libamd_comgr, which {path} needs, was not found")
        super().__init__("hiprtc", "Code", comgr_path, path)

        # hipRTC crashes on a target that it does not know, and hiprtcVersion is the same in every release. The
        # library that does its work, comgr, can list its targets.
        comgr, count, isa = self._libraries[0], ctypes.c_size_t(), ctypes.c_char_p()
        comgr.amd_comgr_get_isa_count(ctypes.byref(count))
        self._archs = set()
        for index in range(count.value):
            comgr.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(isa))
            self._archs.add((isa.value or b"").decode().removeprefix("amdgcn-amd-amdhsa--"))

    def supports(self, arch: str) -> bool:
        return arch in self._archs

    def _target_flags(self, arch: str) -> list[str]:
        return [f"--offload-arch={arch}"]


class Clang(Compiler):
    _OLDEST = 19  # the LLVM of ROCm 6.3's time
    # Version 5 of the code object format is the newest that every supported ROCm loads.
    _FLAGS = "-x hip --cuda-device-only --no-gpu-bundle-output -nogpulib -nogpuinc -mcode-object-version=5"

    def __init__(self) -> None:
        folders = [*os.get_exec_path(), os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm", "bin")]
        names = [*(f"clang++-{major}" for major in range(40, self._OLDEST - 1, -1)), "amdclang++", "clang++"]
        for path in filter(None, (shutil.which(name, path=os.pathsep.join(folders)) for name in names)):
            self._path = path
            banner = self._run("--version").stdout.partition("\n")[0]
            version = re.search(r"clang version (\d+)", banner)
            if version and int(version[1]) >= self._OLDEST:
                self.name, self.identity = f"clang {version[1]}", f"{banner} {self._FLAGS}"
                self._archs = self._run(
                    "--target=amdgcn-amd-amdhsa", "-nogpulib", "--print-supported-cpus"
                ).stdout.split()
                return
        raise CompilerNotFound(f"no clang++ {self._OLDEST} or later is on the PATH")

    def _run(self, *arguments: str, folder: str | None = None) -> subprocess.CompletedProcess[str]:
        command = [self._path, *arguments]
        return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")

    def supports(self, arch: str) -> bool:
        return arch in self._archs

    def compile(self, source: str, headers: Mapping[str, str], arch: str, flags: Sequence[str]) -> tuple[bytes, str]:
        with tempfile.TemporaryDirectory(prefix="flash_ck-") as folder:
            for name, text in {**headers, "kernel.hip": source}.items():
                path = Path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
            options = [*self._FLAGS.split(), f"--offload-arch={arch}", *flags]
            result = self._run(*options, "-I.", "kernel.hip", "-o", "kernel.co", folder=folder)
            if result.returncode:
                raise CompileError(f"{self.name} failed for {arch}:\n{result.stdout}")
            return Path(folder, "kernel.co").read_bytes(), result.stdout


_AMD_COMPILERS: dict[str, type[Compiler]] = {"hiprtc": Hiprtc, "clang": Clang}
_NVIDIA_REMEDY = (
    "A CUDA build of PyTorch brings its own NVRTC, and that one is used: install a build for a CUDA that knows this "
    "GPU. Beside any other build, `pip install --upgrade nvidia-cuda-nvrtc`."
)
_AMD_REMEDY = (
    "Install a ROCm build of PyTorch that knows this GPU, set ROCM_PATH to a ROCm that does, "
    "or install a recent clang and lld (on Debian, `apt install clang-22 lld-22`)."
)


@functools.cache
def _instance(kind: type[Compiler]) -> Compiler:
    return kind()


def is_amd(arch: str) -> bool:
    if not re.fullmatch(r"gfx[0-9a-f]{3,4}|sm_\d{2,3}[af]?", arch):
        raise ValueError(f'arch must be a target such as "gfx942" or "sm_90a", not {arch!r}')
    return arch.startswith("gfx")


def forced(arch: str) -> type[Compiler] | None:
    """The compiler that FLASH_CK_AMD_COMPILER names, if it is set and applies."""
    name = os.environ.get("FLASH_CK_AMD_COMPILER")
    if not name or not is_amd(arch):
        return None
    if name not in _AMD_COMPILERS:
        raise ValueError(f'FLASH_CK_AMD_COMPILER must be "hiprtc" or "clang", not {name!r}')
    return _AMD_COMPILERS[name]


def compiler_for(arch: str) -> Compiler:
    kinds: list[type[Compiler]] = [*_AMD_COMPILERS.values()] if is_amd(arch) else [Nvrtc]
    reasons = []
    for kind in [only] if (only := forced(arch)) else kinds:
        try:
            compiler = _instance(kind)
        except CompilerNotFound as error:
            reasons.append(str(error))
            continue
        if compiler.supports(arch):
            return compiler
        reasons.append(f"the installed {compiler.name} does not know this target")
    remedy = _AMD_REMEDY if is_amd(arch) else _NVIDIA_REMEDY
    raise CompilerNotFound(f"flash_ck cannot compile for {arch}: {'; '.join(reasons)}. {remedy}")
