"""CPU tensors, lent to the HIP runtime's first device for the length of a call."""

import contextlib
import mmap
import threading
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from flash_ck import _C
from flash_ck.backends.kernels.devices import Driven
from flash_ck.rtc.toolchain import libraries


class HipOnHost(Driven):
    def __init__(self) -> None:
        self._driver = libraries.driver("hip")
        target, units = self._driver.device_info(0)
        super().__init__(f"HIP on host memory ({target})", target, units, torch.device("cpu"), 0)

    def launcher(self, catalogue: "_C.Catalogue") -> _C.Launcher:
        return cast(_C.Launcher, _Lending(self._description, catalogue, self._driver))


class _Lending:
    """A launcher whose every method lends its arguments' memory to the device, and waits for it."""

    def __init__(self, gpu: _C.Gpu, catalogue: "_C.Catalogue", driver: _C.HipDriver) -> None:
        self._inner = _C.Launcher(gpu, catalogue, lambda: 0, self._allocate, self._address_of)
        self._driver, self._one_call = driver, threading.Lock()
        self._lent: list[tuple[range, int, list[Tensor]]] = []  # pages, their shift on the device, and their owners

    def __getattr__(self, method: str) -> Any:
        def lending(*arguments: Any) -> Any:
            with self._one_call, contextlib.ExitStack() as self._returns:
                self._returns.callback(self._lent.clear)
                self._lend(list(_tensors_in(arguments)))
                result = getattr(self._inner, method)(*arguments)
                self._driver.synchronize()
                return result

        return lending

    def _lend(self, tensors: list[Tensor]) -> None:
        for start, end in _pages_of(tensors):
            self._lent.append((range(start, end), self._driver.register_host(start, end - start) - start, tensors))
            self._returns.callback(self._driver.unregister_host, start)

    def _allocate(self, size: int) -> Tensor:
        """On pages of its own, which nothing else can have lent."""
        workspace = torch.frombuffer(mmap.mmap(-1, max(size, 1)), dtype=torch.uint8)
        self._lend([workspace])
        return workspace

    def _address_of(self, tensor: Tensor) -> int:
        address = tensor.data_ptr()
        return address + next((shift for pages, shift, _ in self._lent if address in pages), 0)


def _tensors_in(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, tuple | list):
        for value in values:
            yield from _tensors_in(value)


def _pages_of(tensors: list[Tensor]) -> list[tuple[int, int]]:
    """Disjoint ranges of whole pages that cover the tensors' storages: a page can be registered only once."""
    ranges: list[tuple[int, int]] = []
    for address, size in sorted((t.untyped_storage().data_ptr(), t.untyped_storage().nbytes()) for t in tensors):
        if not size:
            continue
        start, end = address // mmap.PAGESIZE * mmap.PAGESIZE, -(-(address + size) // mmap.PAGESIZE) * mmap.PAGESIZE
        if ranges and start < ranges[-1][1]:
            start, earlier_end = ranges.pop()
            end = max(end, earlier_end)
        ranges.append((start, end))
    return ranges
