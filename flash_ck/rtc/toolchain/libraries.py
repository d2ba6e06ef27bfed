"""Finds the vendors' shared libraries. A process must hold one copy of a GPU runtime, so torch's copy comes first."""

import functools
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, overload

from flash_ck import _C


def _loaded() -> Iterator[Path]:
    try:
        mappings = Path("/proc/self/maps").read_text(errors="surrogateescape")
    except OSError:
        return
    for name in dict.fromkeys(re.findall(r" (/.*\.so[^/\n]*)$", mappings, re.MULTILINE)):
        yield Path(name)


def _package_folders(name: str) -> list[Path]:
    """Where a top-level package is installed, without importing it."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _folders() -> Iterator[Path]:
    # Classic ROCm wheels of torch bring their libraries in torch/lib; newer ones depend on the package _rocm_sdk_core.
    for package in ("torch", "_rocm_sdk_core"):
        yield from (folder / "lib" for folder in _package_folders(package))
    for folder in _package_folders("nvidia"):
        yield from sorted(folder.glob("cu[0-9]*/lib"), reverse=True)  # CUDA 13 and later
        yield folder / "cuda_nvrtc" / "lib"
    chosen = [os.environ.get(name) for name in ("ROCM_PATH", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
    yield from (Path(prefix, lib) for prefix in filter(None, chosen) for lib in ("lib", "lib64"))
    yield from map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    for prefix in (sys.prefix, "/opt/rocm", "/usr/local/cuda", "/usr"):
        yield from (Path(prefix, lib) for lib in ("lib", "lib64", f"lib/{os.uname().machine}-linux-gnu"))


def _is_library(path: Path, name: str) -> bool:
    # A wheel may add a hash to the name of a library that it bundles.
    return re.fullmatch(rf"lib{re.escape(name)}(-[0-9a-f]{{8}})?\.so(\.\d.*)?", path.name) is not None


def find_in(folder: Path, name: str) -> Path | None:
    """The library lib<name>.so in a folder, with or without a version."""
    try:
        return max((path for path in folder.glob(f"lib{name}*") if _is_library(path, name)), default=None)
    except OSError:
        return None


def find(name: str) -> Path | None:
    """The library lib<name>.so: the copy that this process has loaded, else torch's, else an installed one."""
    loaded = [path for path in _loaded() if _is_library(path, name)]
    if len(loaded) == 1:
        return loaded[0]
    installed = (path for folder in _folders() if (path := find_in(folder, name)))
    if loaded:
        return next((path for path in installed if path.resolve() in loaded), loaded[0])
    return next(installed, None)


@overload
def driver(vendor: Literal["hip"]) -> _C.HipDriver: ...
@overload
def driver(vendor: str) -> _C.Driver: ...
def driver(vendor: str) -> _C.Driver:
    """The process's one driver for "cuda" or "hip". Raises RuntimeError, with the remedy, where there is none."""
    if vendor not in ("cuda", "hip"):
        raise ValueError(f'vendor must be "cuda" or "hip", not {vendor!r}')
    return _cuda_driver() if vendor == "cuda" else _hip_driver()


@functools.cache
def _cuda_driver() -> _C.Driver:
    try:
        return _C.CudaDriver("libcuda.so.1")  # the system's one copy, which torch opens by this name too
    except RuntimeError as error:
        raise RuntimeError(f"{error}. NVIDIA GPUs need a driver for CUDA 12 or later; see `nvidia-smi`.") from None


@functools.cache
def _hip_driver() -> _C.Driver:
    try:
        return _C.HipDriver(str(find("amdhip64") or "libamdhip64.so"))
    except RuntimeError as error:
        raise RuntimeError(
            f"{error}. AMD GPUs need ROCm 6.3 or later and access to /dev/kfd: install a ROCm build of PyTorch, "
            "or set ROCM_PATH to an installation of ROCm."
        ) from None
