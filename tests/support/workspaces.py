"""A plan's workspaces share one allocation, which hides an overrun of one into the next. Here each has its own."""

import contextlib
import math
from dataclasses import dataclass
from unittest import mock

import torch

from flash_ck.backends.kernels import Kernels, backend
from flash_ck.backends.kernels.plan import Plan, Planner


@dataclass(frozen=True)
class _SeparatePlan:
    plan: Plan
    sizes: list[int]

    def run(self, tensors):
        tensors += (torch.empty(size, dtype=torch.uint8, device=self.plan.device.memory) for size in self.sizes)
        self.plan.run(tensors)


class _SeparatePlanner(Planner):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.sizes = []

    def workspace(self, *shape):
        shared = super().workspace(*shape)
        self.sizes.append(shared.itemsize * math.prod(shape))
        return shared._replace(slot=shared.slot + len(self.sizes) - 1, offset=0)

    def finish(self):
        self._workspace_bytes = 0
        return _SeparatePlan(super().finish(), self.sizes)


@contextlib.contextmanager
def separate_workspaces():
    """Every call within it is planned anew. The plans that it leaves behind are as good as any."""
    with (
        mock.patch.object(backend, "Planner", _SeparatePlanner),
        mock.patch.object(Kernels, "_replay", lambda *_: False),
    ):
        yield
