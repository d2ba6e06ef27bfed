"""Two runtimes that launch the kernels of `flash_ck.rtc` by hand, as the manual tells: without the binding."""

import ctypes
import struct

import torch

from flash_ck.rtc.toolchain import simulator
from flash_ck.rtc.toolchain.targets import find_target


def _view(tensor):
    """The sizes and the byte strides along (column, head, token, entry)."""
    return tensor.shape[::-1], [stride * tensor.itemsize for stride in tensor.stride()[-2::-1]]


class Simulator:
    def __init__(self, target):
        self.target = target

    def tensor_map(self, tensor, box):
        sizes, strides = _view(tensor)
        return struct.pack("P4q3q4i2i", tensor.data_ptr(), *sizes, *strides, *box, tensor.itemsize, 128)

    def launch(self, kernel, blocks, argument):
        simulate = ctypes.CDLL(str(simulator.build_kernel(kernel.source, find_target(self.target)))).flash_ck_simulate
        simulate.restype = ctypes.c_char_p
        assert simulate(argument, blocks, kernel.threads) is None


class Cuda:
    def __init__(self, target):
        self.target, self.driver = target, ctypes.CDLL("libcuda.so.1")

    def tensor_map(self, tensor, box):
        encoded = torch.empty(128, dtype=torch.uint8)  # torch aligns it
        sizes, strides = ((ctypes.c_uint64 * 4)(*values) for values in _view(tensor))
        box, steps = ((ctypes.c_uint32 * 4)(*values) for values in (box, [1] * 4))
        to, data = (ctypes.c_void_p(x.data_ptr()) for x in (encoded, tensor))
        uint16, swizzle_128 = 1, 3
        assert not self.driver.cuTensorMapEncodeTiled(
            to, uint16, 4, data, sizes, strides, box, steps, 0, swizzle_128, 0, 0
        )
        return bytes(encoded.tolist())

    def launch(self, kernel, blocks, argument):
        binary, module, function = kernel.compile(self.target), ctypes.c_void_p(), ctypes.c_void_p()
        arguments = (ctypes.c_char_p * 1)(argument)
        grid = (blocks, 1, 1, kernel.threads, 1, 1, binary.shared_bytes)
        torch.cuda.synchronize()
        assert not (
            self.driver.cuModuleLoadData(ctypes.byref(module), binary.code)
            or self.driver.cuModuleGetFunction(ctypes.byref(function), module, kernel.name.encode())
            or self.driver.cuFuncSetAttribute(function, 8, binary.shared_bytes)  # the most dynamic shared memory
            or self.driver.cuLaunchKernel(function, *grid, None, arguments, None)
            or self.driver.cuCtxSynchronize()
        )
