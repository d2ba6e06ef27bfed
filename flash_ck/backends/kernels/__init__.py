"""The backend that runs the kernels: on a GPU, in the wave simulator, or through the HIP runtime on host memory."""

import functools

from flash_ck.backends.kernels.backend import Kernels
from flash_ck.backends.kernels.catalogue import force, record
from flash_ck.backends.kernels.devices import Gpu, Simulated
from flash_ck.backends.kernels.hip_on_host import HipOnHost

__all__ = ["Kernels", "for_gpu", "for_host", "force", "record"]


@functools.cache
def for_gpu(index: int) -> Kernels:
    return Kernels(Gpu(index))


@functools.cache
def for_host(spec: str) -> Kernels:
    """`spec` is "hip", or "sim:" and a target."""
    return Kernels(HipOnHost() if spec == "hip" else Simulated(spec.removeprefix("sim:")))
