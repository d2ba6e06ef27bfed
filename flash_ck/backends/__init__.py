"""What an op runs on: the kernels, or blockwise PyTorch for CPU tensors."""

import os

from torch import Tensor

from flash_ck.backends import kernels
from flash_ck.backends.blockwise import Blockwise
from flash_ck.backends.protocol import Backend

_BLOCKWISE = Blockwise()


def select(tensor: Tensor) -> Backend:
    """The backend that serves the device of `tensor`."""
    if tensor.is_cuda:
        return kernels.for_gpu(tensor.get_device())
    if not tensor.is_cpu:
        raise ValueError(f"the inputs must be on the CPU or on an AMD or NVIDIA GPU, got {tensor.device}")
    spec = os.environ.get("FLASH_CK_CPU_BACKEND") or "torch"
    if spec == "torch":
        return _BLOCKWISE
    if spec == "hip" or spec.startswith("sim:"):
        return kernels.for_host(spec)
    raise ValueError(f"FLASH_CK_CPU_BACKEND must be 'torch', 'sim:<arch>' or 'hip', got {spec!r}")
