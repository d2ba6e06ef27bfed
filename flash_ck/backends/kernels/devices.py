"""Where kernels are loaded and launched."""

import contextlib
import mmap
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flash_ck import _C
from flash_ck.rtc import Binary, libraries, simulator
from flash_ck.rtc.kernel import Kernel
from flash_ck.rtc.targets import Target, find_target


class Device(ABC):
    def __init__(self, name: str, target: str, units: int, memory: torch.device) -> None:
        self.name = name  # tuning results are kept by this
        self.target: Target = find_target(target)
        self.units = units  # compute units, or multiprocessors
        self.memory = memory
        self._loaded: dict[str, _C.Kernel] = {}

    def load(self, kernels: Sequence[Kernel]) -> list[_C.Kernel]:
        """Those that are not in the disk cache compile side by side."""
        if missing := [kernel for kernel in kernels if kernel.source not in self._loaded]:
            for kernel in missing[1:]:
                # The cache hands the result over, and a failure is met again below. No thread starts at shutdown.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(target=self._try_to_build, args=(kernel,)).start()
            for kernel in missing:
                self._loaded.setdefault(kernel.source, self._load(kernel, self._build(kernel)))
        return [self._loaded[kernel.source] for kernel in kernels]

    def _try_to_build(self, kernel: Kernel) -> None:
        with contextlib.suppress(Exception):
            self._build(kernel)

    @abstractmethod
    def _build(self, kernel: Kernel) -> Any: ...

    @abstractmethod
    def _load(self, kernel: Kernel, built: Any) -> _C.Kernel: ...

    @abstractmethod
    def launch(self, launches: list[_C.Launch], tensors: list[Tensor]) -> None: ...


class _Driven(Device):
    def __init__(self, name: str, target: str, units: int, memory: torch.device, index: int) -> None:
        super().__init__(name, target, units, memory)
        self._index = index

    def _build(self, kernel: Kernel) -> Binary:
        return kernel.compile(self.target.arch)

    def _load(self, kernel: Kernel, built: Binary) -> _C.Kernel:
        vendor = self.target.vendor
        dynamic_bytes = built.shared_bytes if vendor == "cuda" else 0
        return libraries.driver(vendor).load(
            built.code, kernel.name, self._index, dynamic_bytes, self.target.starts_early
        )


class Gpu(_Driven):
    def __init__(self, index: int) -> None:
        found = torch.cuda.get_device_properties(index)
        target = found.gcnArchName if torch.version.hip else f"sm_{found.major}{found.minor}"
        super().__init__(
            f"{found.name} ({find_target(target).arch})",
            target,
            found.multi_processor_count,
            torch.device("cuda", index),
            index,
        )

    def launch(self, launches: list[_C.Launch], tensors: list[Tensor]) -> None:
        _C.launch(launches, torch._C._cuda_getCurrentRawStream(self._index), [t.data_ptr() for t in tensors])


class HipOnHost(_Driven):
    """CPU tensors, lent to the HIP runtime's first device for the length of a call."""

    def __init__(self) -> None:
        self._driver = libraries.driver("hip")
        target, units = self._driver.device_info(0)
        super().__init__(f"HIP on host memory ({target})", target, units, torch.device("cpu"), 0)

    def launch(self, launches: list[_C.Launch], tensors: list[Tensor]) -> None:
        with contextlib.ExitStack() as stack:
            shifts = []
            for start, end in _pages_of(tensors):
                shifts.append((start, end, self._driver.register_host(start, end - start) - start))
                stack.callback(self._driver.unregister_host, start)
            pointers = [t.data_ptr() for t in tensors]
            _C.launch(
                launches, 0, [p + next((by for start, end, by in shifts if start <= p < end), 0) for p in pointers]
            )
            self._driver.synchronize()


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


class Simulated(Device):
    # Few, so that a small problem still makes a persistent block take several tiles.
    _UNITS = 3

    def __init__(self, target: str) -> None:
        super().__init__(f"simulator ({target})", target, self._UNITS, torch.device("cpu"))

    def _build(self, kernel: Kernel) -> Path:
        return simulator.build_kernel(kernel.source, self.target)

    def _load(self, kernel: Kernel, built: Path) -> _C.Kernel:
        return _C.simulated_kernel(built)

    def launch(self, launches: list[_C.Launch], tensors: list[Tensor]) -> None:
        _C.launch(launches, 0, [t.data_ptr() for t in tensors])
