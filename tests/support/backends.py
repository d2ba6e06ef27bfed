"""The backends that the suite runs on, and inputs for them."""

import contextlib
import math
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import flash_ck.backends
from flash_ck.backends import kernels, select
from tests.toolchains import missing, require_host_compiler

SIMULATED = ("sim:gfx942", "sim:sm_80", "sim:sm_90a", "sim:gfx90a", "sim:gfx950", "sim:gfx1100", "sim:gfx1201")
NAMES = ("torch", *SIMULATED, "hip", "gpu", "gpu:portable")
# Calls take the CDNA pipeline only at lengths that few tests have. With this suffix, a backend takes it at any.
ON_CDNA = "+cdna"
# Small calls take lower tiles than large ones. With this suffix, they do not.
TALL = "+tall"


def poison(*tensors):
    for tensor in tensors:
        if tensor is not None:
            tensor.detach().fill_(math.nan if tensor.is_floating_point() else 113)


class PoisonedAllocations(TorchFunctionMode):
    ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in self.ALLOCATORS:
            poison(result)
        return result


class Poisoning:
    """A backend whose outputs and workspaces start as NaN, so that an element left unwritten fails its test."""

    def __init__(self, inner, calls, workspaces):
        self.inner, self.calls, self.workspaces = inner, calls, workspaces

    def run(self, method, outputs, *arguments):
        poison(*outputs)
        with self.workspaces():
            getattr(self.inner, method)(*arguments)

    def forward(self, call, *outputs):
        self.calls.append(call)
        self.run("forward", outputs, call, *outputs)

    def backward(self, call, g):
        self.run("backward", (g.dq, g.dk, g.dv, g.dbias, g.delta, *g.dcaptured), call, g)

    def jvp(self, call, out, lse, tangents):
        self.calls.append(call)
        self.run("jvp", (out, lse, tangents.out, tangents.lse), call, out, lse, tangents)

    def append(self, call, rotated_q):
        self.run("append", (rotated_q,), call, rotated_q)

    def combine(self, out_partial, lse_partial, *outputs):
        self.run("combine", outputs, out_partial, lse_partial, *outputs)

    def sink_gradient(self, sink, lse, delta, dsink):
        self.run("sink_gradient", (dsink,), sink, lse, delta, dsink)

    def block_table(self, lists, table):
        self.run("block_table", (table,), lists, table)


class BackendUnderTest:
    def __init__(self, name):
        self.prefers_cdna = name.endswith(ON_CDNA)
        self.prefers_tall = name.endswith(TALL)
        self.name = name = name.removesuffix(ON_CDNA).removesuffix(TALL)
        self.is_gpu = name.startswith("gpu")
        self.has_kernels = name != "torch"
        self.device = torch.device("cuda" if self.is_gpu else "cpu")
        self.environment = {} if self.is_gpu else {"FLASH_CK_CPU_BACKEND": name}
        if name == "gpu:portable":
            self.environment["FLASH_CK_PIPELINE"] = "portable"
        self.calls = []  # each `Attention` that the forward pass was given

    def install(self, monkeypatch):
        """Routes the calls of one test here."""
        if self.is_gpu and not torch.cuda.is_available():
            missing("PyTorch sees no GPU")
        if self.name.startswith("sim:"):
            require_host_compiler()
        for variable, value in self.environment.items():
            monkeypatch.setenv(variable, value)
        monkeypatch.setattr(flash_ck.backends, "select", self.select)
        return self

    def preference(self):
        """A context in which calls take the pipeline or the tiles that the backend's name asks for."""

        def chooser(solutions):
            return next((solution for solution in solutions if solution.pipeline == "cdna"), solutions[0])

        def tall(solutions):
            usual = replace(solutions[0].problem, _most_rows=0)._ranked(solutions[0].target)
            return next(each for best in usual for each in solutions if each.name == best.name)

        if not (self.prefers_cdna or self.prefers_tall):
            return contextlib.nullcontext()
        return kernels.force(chooser if self.prefers_cdna else tall)

    def select(self, tensor):
        workspaces = PoisonedAllocations if self.has_kernels else contextlib.nullcontext
        return Poisoning(select(tensor), self.calls, workspaces)

    @property
    def arch(self):
        return select(torch.empty(0, device=self.device)).arch if self.has_kernels else None

    @property
    def is_hopper(self):
        return self.arch == "sm_90a" and self.name != "gpu:portable"

    @property
    def fp8(self):
        """The target's own dialect."""
        return torch.float8_e4m3fnuz if self.arch == "gfx942" else torch.float8_e4m3fn

    def record(self):
        """A context that gives the list of the solutions launched within it."""
        if not self.has_kernels:
            pytest.skip("the torch backend launches no kernels")
        return kernels.record()

    def randn(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, device=self.device).to(dtype)

    def rand(self, *shape):
        return torch.rand(shape, device=self.device)

    def index(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def qkv(self, batch, queries, keys, heads=2, kv_heads=None, d=64, dv=None, dtype=torch.bfloat16):
        kv_heads = kv_heads or heads
        shapes = ((queries, heads, d), (keys, kv_heads, d), (keys, kv_heads, dv or d))
        return [self.randn(batch, *shape, dtype=dtype) for shape in shapes]

    def capture(self, step, warm=True):
        """A CUDA graph of `step`, and the results that each replay refills."""
        if warm:
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()
            torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = step()
        return graph, results
