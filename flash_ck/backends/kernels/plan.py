"""A call's launches, worked out once and replayed for every later call of the same shapes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from flash_ck import _C
from flash_ck.backends.kernels import choice
from flash_ck.backends.kernels.devices import Device
from flash_ck.rtc import Kernel, Problem, Solution

_MAX_BLOCKS = 2**31 - 1
_MAX_AMD_THREADS = 2**32 - 1  # HIP counts a grid in threads


class Buffer(NamedTuple):
    """A tensor of the call, or a piece of its workspace."""

    slot: int  # which of the call's addresses
    offset: int  # in bytes
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int


class Arguments:
    """The fields of a kernel's parameters, by their names in params.h. Those that are not given keep their defaults."""

    def __init__(self, **numbers: float) -> None:
        self.numbers = dict(numbers)
        self.pointers: dict[str, Buffer] = {}
        self.tensor_maps: dict[str, tuple[Buffer, Sequence[int]]] = {}

    def copy(self, **numbers: float) -> "Arguments":
        other = Arguments(**(self.numbers | numbers))
        other.pointers, other.tensor_maps = dict(self.pointers), dict(self.tensor_maps)
        return other

    def pointer(self, name: str, buffer: Buffer | None) -> None:
        if buffer is not None:
            self.pointers[name] = buffer

    def view(self, name: str, buffer: Buffer | None, axes: str) -> None:
        """`axes` names those of the buffer, and may name more at the front, which it is broadcast along."""
        if buffer is None:
            return
        self.pointers[f"{name}.data"] = buffer
        strides = {axis: stride for axis, (_, stride) in _by_axis(buffer, axes).items()}
        self.numbers |= {
            f"{name}.{axis}": strides.get(axis, 0) for axis in ("split", "batch", "head", "token", "column")
        }

    def bind(self, kernel: Kernel, loaded: _C.Kernel, blocks: int, draws_work: bool) -> _C.Launch:
        fields = kernel.parameters
        params = kernel.pack(self.numbers | {name: buffer.offset for name, buffer in self.pointers.items()})
        pointers = [(fields[name].offset, buffer.slot) for name, buffer in self.pointers.items()]
        maps = [_tensor_map(fields[name].offset, *given) for name, given in self.tensor_maps.items()]
        counter = fields["counter_slot"].offset if draws_work else -1
        return _C.Launch(loaded, blocks, kernel.threads, params, pointers, maps, counter)


def _tensor_map(offset: int, buffer: Buffer, box: Sequence[int]) -> _C.TensorMapSpec:
    found = _by_axis(buffer, "batch token head column")
    sizes, strides = zip(*(found.get(axis, (1, 0)) for axis in ("column", "head", "token", "batch")), strict=True)
    byte_strides = [stride * buffer.itemsize for stride in strides[1:]]
    return _C.TensorMapSpec(offset, buffer.slot, buffer.itemsize, sizes, byte_strides, box, box[0] * buffer.itemsize)


def _by_axis(buffer: Buffer, axes: str) -> dict[str, tuple[int, int]]:
    """Each axis's size and stride. An axis of size 1 gets stride 0, which broadcasts it."""
    named = zip(reversed(axes.split()), reversed(buffer.shape), reversed(buffer.strides), strict=False)
    return {axis: (size, stride if size > 1 else 0) for axis, size, stride in named}


@dataclass(frozen=True)
class Plan:
    device: Device
    launches: list[_C.Launch]
    workspace_bytes: int
    solutions: list[Solution]

    def run(self, tensors: list[Tensor]) -> None:
        if self.workspace_bytes:
            tensors.append(torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self.device.memory))
        self.device.launch(self.launches, tensors)
        for launched in choice.records:
            launched += self.solutions


class Planner:
    """Collects the launches of one plan."""

    _WORKSPACE_ALIGNMENT = 256

    def __init__(self, device: Device, tensors: list[Tensor]) -> None:
        self.device = device
        self._tensors = tensors
        self._workspace_bytes = 0
        self._launches: list[tuple[Kernel, Arguments, int, bool]] = []
        self._solutions: list[Solution] = []

    def buffer(self, tensor: Tensor | None) -> Buffer | None:
        return None if tensor is None else self.given(tensor)

    def given(self, tensor: Tensor) -> Buffer:
        slot = next(i for i, other in enumerate(self._tensors) if other is tensor)
        return Buffer(slot, 0, tuple(tensor.shape), tensor.stride(), tensor.itemsize)

    def workspace(self, *shape: int) -> Buffer:
        """A contiguous array of 4-byte elements, with nothing in it yet."""
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        buffer = Buffer(len(self._tensors), self._workspace_bytes, shape, strides, 4)
        self._workspace_bytes += -(-4 * math.prod(shape) // self._WORKSPACE_ALIGNMENT) * self._WORKSPACE_ALIGNMENT
        return buffer

    def choose(self, problem: Problem) -> Solution:
        return choice.choose(problem, self.device)

    def launch(self, kernel: Kernel, arguments: Arguments, blocks: int, *, items: int = 0) -> None:
        """With more `items` than blocks, the blocks draw them from a counter."""
        most = _MAX_AMD_THREADS // kernel.threads if self.device.target.vendor == "hip" else _MAX_BLOCKS
        if max(blocks, items) > most:
            raise ValueError(f"batch x heads x tiles must be at most {most} for one call, got {max(blocks, items)}")
        if blocks:
            self._launches.append((kernel, arguments, blocks, items > blocks))

    def launch_solution(
        self, solution: Solution, arguments: Arguments, items: int, mapped: Mapping[str, Tensor]
    ) -> None:
        """`mapped` has the tensors that the solution may want tensor maps of."""
        arguments = arguments.copy(work_items=items)
        for name, box in solution.tensor_boxes.items():
            if mapped[name].numel():  # an empty tensor is never loaded, and has no valid map
                arguments.tensor_maps[name] = self.given(mapped[name]), box
        blocks = items
        if solution.pipeline == "hopper":
            arguments.numbers["keys_per_load"] = solution.tensor_boxes["k"][2]
            blocks = min(items, self.device.units)  # they stay for more work
        self.launch(solution._kernel, arguments, blocks, items=items)
        self._solutions.append(solution)

    def finish(self) -> Plan:
        loaded = self.device.load([kernel for kernel, *_ in self._launches])
        launches = [
            arguments.bind(kernel, handle, blocks, draws_work)
            for (kernel, arguments, blocks, draws_work), handle in zip(self._launches, loaded, strict=True)
        ]
        return Plan(self.device, launches, self._workspace_bytes, self._solutions)
