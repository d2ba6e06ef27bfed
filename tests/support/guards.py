"""Runs a call on CPU tensors on any backend, with every tensor laid out afresh between guard zones.

All of an op's tensors travel in one buffer, so a GPU is waited for twice an op, and the checking is done on the host.
"""

import itertools
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten_with_path

from tests.support.layouts import is_view
from tests.support.workspaces import separate_workspaces

GUARD_BYTES = 4096
NAN_BYTE = 0xFF  # repeated, it is a NaN in fp32, fp16, bf16 and e4m3fn, and -1 in an index
FINITE_BYTE = 0x3C  # round workspaces, where an atomic addition to a NaN could leave no mark


class Placement(NamedTuple):
    """How a tensor lies in memory. All counts are of elements."""

    order: int = 0  # which permutation of the axes before the last
    gap: int = 0  # after each run along each axis
    offset: int = 0  # from an aligned address
    step: int = 1  # along the innermost axis
    column_major: bool = False  # the innermost axis is the tokens'

    def strides(self, shape):
        """The strides, and the span that they take."""
        axes = list(reversed(range(len(shape))))
        innermost = [axes.pop(2 if self.column_major else 0)] if axes else []
        orders = list(itertools.permutations(axes))
        strides, span = [0] * len(shape), self.step
        for axis in (*innermost, *orders[self.order % len(orders)]):
            strides[axis], span = span, span * shape[axis] + self.gap
        return strides, span


class Slot:
    """One tensor's place in the buffer. An axis that was expanded stays so."""

    def __init__(self, name, tensor, placement, start):
        self.name, self.shape, self.start = name, tensor.shape, start
        self.values = tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        self.strides, span = placement.strides(self.values.shape)
        self.first = start // tensor.itemsize + placement.offset
        self.end = -(-(self.first + span) * tensor.itemsize // 256) * 256 + GUARD_BYTES

    def view(self, buffer):
        return buffer.view(self.values.dtype).as_strided(self.values.shape, self.strides, self.first)


class GuardedAllocations(TorchFunctionMode):
    """Puts a guard zone on either side of each workspace, and NaN in those that are not asked to be zero."""

    EMPTY = (torch.empty, torch.empty_like, torch.Tensor.new_empty)
    ZEROS = (torch.zeros, torch.zeros_like, torch.Tensor.new_zeros)

    def __init__(self):
        super().__init__()
        self.zones = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function not in self.EMPTY + self.ZEROS or not result.numel():
            return result
        buffer = result.new_full((result.nbytes + 2 * GUARD_BYTES,), FINITE_BYTE, dtype=torch.uint8)
        before, inside, after = buffer.split([GUARD_BYTES, result.nbytes, GUARD_BYTES])
        self.zones += (before, after)
        inside.fill_(NAN_BYTE if function in self.EMPTY else 0)
        return inside.view(result.dtype).as_strided(result.shape, result.stride())


class Guarded:
    """A backend that fails if `inner` changes any byte but an element of an output."""

    def __init__(self, inner, device, placements):
        self.inner, self.device, self.placements = inner, device, placements

    def run(self, launch, tensors, written):
        """`launch` receives the copies of `tensors`, by name. Those named in `written` are copied back."""
        slots, end = {}, GUARD_BYTES
        leaves, structure = tree_flatten_with_path(tensors)
        for number, ((entry, *_), tensor) in enumerate(leaves):
            if isinstance(tensor, torch.Tensor):
                slots[number] = Slot(entry.key, tensor, self.placements.get(entry.key, Placement()), end)
                end = slots[number].end
        expected = torch.full((end,), NAN_BYTE, dtype=torch.uint8)
        for slot in slots.values():
            slot.view(expected).copy_(slot.values)

        buffer = expected.to(self.device, copy=True)
        copies = {number: slot.view(buffer).expand(slot.shape) for number, slot in slots.items()}
        with separate_workspaces(), GuardedAllocations() as workspaces:
            launch(structure.unflatten(copies.get(number, leaf) for number, (_, leaf) in enumerate(leaves)))
        found = torch.cat([buffer, *workspaces.zones]).cpu()

        assert (found[end:] == FINITE_BYTE).all(), "a workspace was overrun"
        for slot in slots.values():
            if slot.name in written:
                slot.view(expected).copy_(slot.values.copy_(slot.view(found)))
        if not torch.equal(found[:end].view(torch.int64), expected.view(torch.int64)):
            at = int((found[:end] != expected).nonzero()[0])
            nearest = min(slots.values(), key=lambda slot: max(slot.start - at, at - slot.end + GUARD_BYTES))
            raise AssertionError(f"a stray write, {at - nearest.start} bytes from the start of {nearest.name}")

    def forward(self, call, out, lse, random_bytes):
        outputs = {"out": out, "lse": lse, "random_bytes": random_bytes}

        def launch(copies):
            if is_view(call.k, call.v):
                copies["v"] = copies["k"][..., : call.v.shape[-1]]
            self.inner.forward(_like(call, copies), *map(copies.get, outputs))

        self.run(launch, call._asdict() | outputs, outputs)

    def backward(self, call, gradients):
        self.run(
            lambda copies: self.inner.backward(_like(call, copies), _like(gradients, copies)),
            call._asdict() | gradients._asdict(),
            ("dq", "dk", "dv", "dbias", "delta", "dcaptured"),
        )

    def jvp(self, call, out, lse, tangents):
        named = {f"d{name}": x for name, x in tangents._asdict().items()}

        def launch(copies):
            self.inner.jvp(_like(call, copies), copies["out"], copies["lse"], tangents._make(map(copies.get, named)))

        self.run(launch, call._asdict() | {"out": out, "lse": lse} | named, ("out", "lse", "dout", "dlse"))

    def append(self, call, rotated_q):
        self.run(
            lambda copies: self.inner.append(_like(call, copies), copies["rotated_q"]),
            call._asdict() | {"rotated_q": rotated_q},
            ("k_cache", "rotated_q", "ends", *["v_cache"] * (call.v is not None)),
        )

    def sink_gradient(self, sink, lse, delta, dsink):
        tensors = {"sink": sink, "lse": lse, "delta": delta, "dsink": dsink}
        self.run(lambda copies: self.inner.sink_gradient(**copies), tensors, ("dsink",))

    def block_table(self, lists, table):
        self.run(lambda copies: self.inner.block_table(**copies), {"lists": lists, "table": table}, ("table",))


def _like(record, values):
    return record._make(values[name] for name in record._fields)
