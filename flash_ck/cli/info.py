"""Shows what flash_ck found on this machine, what is missing, and how to mend it."""

import argparse
import os
import platform
from collections.abc import Callable
from pathlib import Path

import torch

import flash_ck
from flash_ck.backends import kernels
from flash_ck.rtc import tuning
from flash_ck.rtc.toolchain import cache, compilers, libraries, simulator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def _no_gpu() -> str:
    for node, vendor, build, suits in (
        ("/dev/kfd", "an AMD", "ROCm", torch.version.hip),
        ("/dev/nvidiactl", "an NVIDIA", "CUDA", torch.version.cuda),
    ):
        if Path(node).exists() and not suits:
            raise RuntimeError(f"this machine has {vendor} GPU, but this is no {build} build of PyTorch: install one")
        if Path(node).exists() and not os.access(node, os.R_OK | os.W_OK):
            raise RuntimeError(f"you may not open {node}: join the group that owns it (often `render` or `video`)")
    return "none that PyTorch sees; CPU tensors run on the `torch` backend"


def _gpu(index: int) -> str:
    device = kernels.for_gpu(index).device
    libraries.driver(device.target.vendor)
    compiler = compilers.compiler_for(device.target.arch)
    return f"{device.name}, {device.units} compute units, compiled for by {compiler.name}"


def _cache() -> str:
    root = cache.root()
    entries = sum(map(len, cache.contents().values()))
    note = "" if cache.is_writable() else "; read-only, so set FLASH_CK_CACHE_DIR to keep new kernels"
    return f"{root}, {entries} entries{note}"


def report() -> tuple[list[str], bool]:
    """The lines, and whether something that this machine needs is missing."""
    lines: list[str] = []

    def show(label: str, find: Callable[[], str], *, needed: bool = True) -> bool:
        try:
            lines.append(f"{label:<14}{find()}")
        except (RuntimeError, ValueError) as error:
            lines.append(f"{label:<14}{'MISSING' if needed else 'absent'}: {error}")
            return needed
        return False

    build = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda or 'none'}"
    show("flash_ck", lambda: flash_ck.__version__)
    show("Python", lambda: f"{platform.python_version()} on {platform.platform()}")
    show("PyTorch", lambda: f"{torch.__version__} ({build})")
    gpus = range(torch.cuda.device_count())
    faults = [show(f"GPU {index}", lambda index=index: _gpu(index)) for index in gpus]  # type: ignore[misc]
    if not gpus:
        faults.append(show("GPU", _no_gpu))
        show("AMD builds", lambda: compilers.compiler_for("gfx942").name, needed=False)
        show("NVIDIA builds", lambda: compilers.compiler_for("sm_80").name, needed=False)
    show("simulator", simulator.compiler_version, needed=False)
    show("cache", _cache)
    faults.append(show("tuning", lambda: f"{tuning.path()}, {len(tuning.results(tuning.path()))} results"))
    if settings := [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("FLASH_CK_")]:
        show("settings", lambda: " ".join(settings))
    return lines, any(faults)


def run(options: argparse.Namespace) -> int:
    lines, faulty = report()
    print(*lines, sep="\n")
    return faulty
