"""The binding on a real driver, with a kernel that adds its second parameter to its first and reports its slot."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from flash_ck.rtc.toolchain import libraries
from flash_ck.rtc.toolchain.build import compile_kernel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SOURCE = """
struct Params { int* out; int step, slot; };
extern "C" __attribute__((global)) void add(Params p) { p.out[0] += p.step, p.out[1] = p.slot; }
"""


def load(device=0):
    gpu = torch.cuda.get_device_properties(device)
    vendor, arch = (
        ("hip", gpu.gcnArchName.split(":")[0]) if torch.version.hip else ("cuda", f"sm_{gpu.major}{gpu.minor}")
    )
    return libraries.driver(vendor).load(compile_kernel(SOURCE, arch).code, "add", device, 0)


def add(kernel, out, step, threads=1):
    stream = torch.cuda.current_stream(out.device).cuda_stream
    kernel.launch(struct.pack("Pii", out.data_ptr(), step, kernel.counter_slot(stream)), 1, threads, stream)


def test_a_new_thread_launches_on_any_device():
    for device in range(torch.cuda.device_count()):
        out = torch.zeros(2, dtype=torch.int32, device=device)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(add, load(device), out, 5).result()
        assert out.tolist() == [5, 0]
        assert torch.cuda.current_device() == 0


def test_a_kernel_first_used_during_capture_replays():
    out, graph = torch.zeros(2, dtype=torch.int32, device=0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel = load()
        add(kernel, out, 1)
        add(kernel, out, 10)
    graph.replay()
    graph.replay()
    assert out.tolist() == [22, 1]


def test_a_refused_launch_raises_and_leaves_the_device_usable():
    out, kernel = torch.zeros(2, dtype=torch.int32, device=0), load()
    with pytest.raises(RuntimeError, match="could not launch add"):
        add(kernel, out, 1, threads=2048)
    add(kernel, out, 3)
    assert (out + 1).tolist() == [4, 1]
