"""The device that a command runs kernels on."""

import argparse
import os

import torch

from flash_ck.backends import kernels


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=int, metavar="INDEX", help="which GPU; by default the first")


def find(options: argparse.Namespace) -> kernels.Kernels:
    """A GPU, unless FLASH_CK_CPU_BACKEND names kernels to run on the CPU and no GPU is asked for."""
    spec = os.environ.get("FLASH_CK_CPU_BACKEND", "")
    if options.device is None and (spec == "hip" or spec.startswith("sim:")):
        return kernels.for_host(spec)
    index = options.device or 0
    if not 0 <= index < torch.cuda.device_count():
        raise RuntimeError(
            f"PyTorch sees no GPU {index}: see `python -m flash_ck info`. "
            "To run the kernels in the simulator, set FLASH_CK_CPU_BACKEND=sim:gfx942."
        )
    torch.cuda.set_device(index)
    return kernels.for_gpu(index)
