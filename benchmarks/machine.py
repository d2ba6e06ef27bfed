"""What the benchmarks run on."""

import argparse
from typing import Any

import torch

import flash_ck


def device(parser: argparse.ArgumentParser, tiny: bool) -> torch.device:
    if not torch.cuda.is_available() and not tiny:
        parser.error("torch finds no GPU; --tiny tries the benchmarks' code on the CPU")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def environment(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "flash_ck": flash_ck.__version__,
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
    }
