"""What the benchmarks run on."""

import argparse
import importlib.metadata
import subprocess
import sys
from typing import Any

import torch

import flash_ck


def device(parser: argparse.ArgumentParser, tiny: bool) -> torch.device:
    if not torch.cuda.is_available() and not tiny:
        parser.error("torch finds no GPU; --tiny tries the benchmarks' code on the CPU")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _peer_versions() -> dict[str, str]:
    owners = importlib.metadata.packages_distributions()
    names = (name for module in ("aiter", "flash_attn", "triton") for name in owners.get(module, ()))
    return {name: importlib.metadata.version(name) for name in names}


def environment(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "flash_ck": flash_ck.__version__,
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        **_peer_versions(),
    }


def selftest() -> dict[str, Any]:
    """What it says begins with the machine's description. It has its own process, so that a crash is reported too."""
    command = [sys.executable, "-m", "flash_ck", "selftest"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    return {"passed": done.returncode == 0, "output": done.stdout.splitlines()}
