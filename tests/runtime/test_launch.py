"""Launches, against a kernel that echoes its parameters and stand-ins for the vendors' drivers."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch

import flash_ck
from flash_ck import _C
from flash_ck.backends import kernels
from flash_ck.rtc.toolchain import libraries
from tests.support.verify import verify

CAPTURING_STREAM, PER_THREAD_STREAM = 0xCA97, 2


@pytest.fixture(scope="module")
def echo(shared_object):
    return _C.simulated_kernel(shared_object("echo_kernel.cpp"))


def test_a_kernel_gets_its_grid_and_its_parameters(echo):
    out = ctypes.create_string_buffer(264)
    params = struct.pack("Pqf", ctypes.addressof(out), -16, 1.5).ljust(256, b"\0")
    echo.launch(params, 70_000, 256, 0)
    assert out.raw == struct.pack("II", 70_000, 256) + params


def test_the_simulator_s_errors_are_raised(echo, tmp_path):
    with pytest.raises(RuntimeError, match="a block needs threads"):
        echo.launch(bytes(256), 1, 0, 0)
    with pytest.raises(RuntimeError, match=r"absent\.so"):
        _C.simulated_kernel(tmp_path / "absent.so")


@pytest.fixture(scope="module")
def cuda(fake_cuda):
    library = ctypes.CDLL(fake_cuda)
    record = (ctypes.c_longlong * 5).in_dll(library, "last_launch")

    def run(kernel, stream=0, threads=128):
        kernel.launch(struct.pack("i", 9), 7, threads, stream)
        return dict(zip(["context", "blocks", "shared_bytes", "stream", "argument"], record, strict=True))

    def context():
        library.cuCtxGetCurrent(ctypes.byref(current := ctypes.c_longlong()))
        return current.value

    return SimpleNamespace(library=library, load=_C.CudaDriver(fake_cuda).load, run=run, context=context)


@pytest.mark.parametrize("callers_context", [0, 100, 101], ids=["none", "another device", "the same device"])
def test_a_kernel_runs_on_its_device_and_leaves_the_caller_s(cuda, callers_context):
    cuda.library.cuCtxSetCurrent(ctypes.c_longlong(callers_context))
    kernel = cuda.load(b"code", "kernel", 1, 200_000)
    assert cuda.run(kernel, 55) == {"context": 101, "blocks": 7, "shared_bytes": 200_000, "stream": 55, "argument": 9}
    with pytest.raises(RuntimeError, match=r"could not launch kernel: refused \(FAKE_ERROR\)"):
        cuda.run(kernel, threads=2048)
    with pytest.raises(RuntimeError, match="kernel other: not found"):
        cuda.load(b"code", "other", 1, 0)
    assert cuda.context() == callers_context
    cuda.library.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode := ctypes.c_int(0)))
    assert mode.value == 0


def test_the_driver_encodes_tensor_maps_in_the_kernel_s_context(cuda, idle_gpu):
    idle_gpu()
    cuda.library.cuCtxSetCurrent(ctypes.c_longlong(0))
    q, k, v = (torch.zeros(2, tokens, 3, 64, dtype=torch.bfloat16) for tokens in (1, 100, 100))
    flash_ck.flash_attn_func(q, k, v)
    uint16, swizzle_128, promote_128 = 1, 3, 2  # cuda.h's values
    expected = [uint16, 4, v.data_ptr(), 2, 38400, 1, 0, swizzle_128, promote_128, 0]
    assert list((ctypes.c_longlong * 10).in_dll(cuda.library, "last_map")) == expected
    assert cuda.context() == 0


def test_launches_that_could_overlap_never_share_a_counter(cuda):
    kernel = cuda.load(b"code", "kernel", 0, 0)
    eager = [kernel.counter_slot(stream) for stream in (0, 10, 20)]
    captured = [kernel.counter_slot(CAPTURING_STREAM) for _ in range(_C.COUNTER_SLOTS - 3)]
    assert sorted(eager + captured) == list(range(_C.COUNTER_SLOTS))
    assert [kernel.counter_slot(stream) for stream in (0, 10, 20, 30, CAPTURING_STREAM)] == [*eager, -1, -1]
    assert cuda.load(b"code", "kernel", 0, 0).counter_slot(PER_THREAD_STREAM) == -1


class HostMemory:
    """The part of HIP's runtime that lends memory. As there, a page can be lent only once at a time."""

    def __init__(self):
        self.lent, self.loans = {}, 0

    def device_info(self, device):
        return "gfx942", 3

    def register_host(self, address, size):
        assert all(address + size <= start or end <= address for start, end in self.lent.items())
        self.lent[address], self.loans = address + size, self.loans + 1
        return address

    def unregister_host(self, address):
        del self.lent[address]

    def synchronize(self):
        assert self.lent


def test_hip_on_host_lends_memory_for_the_length_of_a_call(use_backend, monkeypatch):
    memory, backend = HostMemory(), use_backend("sim:gfx942")
    monkeypatch.setattr(libraries, "driver", lambda vendor: memory)
    device = kernels.HipOnHost()
    device.load = kernels.Simulated("gfx942").load
    lending = kernels.Kernels(device)
    monkeypatch.setattr(flash_ck.backends, "select", lambda _: lending)
    verify(backend, *backend.qkv(2, 70, 300), causal=True, num_splits=2)
    assert memory.loans and not memory.lent
