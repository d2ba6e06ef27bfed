"""Where kernels are loaded and launched."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from flash_ck import _C
from flash_ck.rtc import Binary, Kernel, Solution, spills
from flash_ck.rtc.toolchain import background, libraries, simulator, waiting
from flash_ck.rtc.toolchain.targets import Target, find_target


class Device(ABC):
    bytes_per_clock = 0.0  # from memory, where that is known

    def __init__(self, name: str, target: str, units: int, memory: torch.device) -> None:
        self.name = name  # tuning results are kept by this
        self.target: Target = find_target(target)
        self.units = units  # compute units, or multiprocessors
        self.memory = memory
        self._allocate = torch.empty(0, dtype=torch.uint8, device=memory).new_empty
        self._loaded: dict[str, _C.Kernel] = {}

    def launcher(self, catalogue: "_C.Catalogue") -> _C.Launcher:
        return _C.Launcher(self._description, catalogue, self._stream, self._allocate)

    def load(self, kernels: Sequence[Kernel], what: str) -> list[_C.Kernel]:
        if missing := [kernel for kernel in kernels if kernel.source not in self._loaded]:
            builds = waiting.build_all(missing, self._build, self.target.arch, what)
            for kernel, built in zip(missing, builds, strict=True):
                self._loaded.setdefault(kernel.source, self._load(kernel, built))
        return [self._loaded[kernel.source] for kernel in kernels]

    def best(self, ranked: list[Solution]) -> Solution:
        return ranked[0]

    @abstractmethod
    def foresee(self, kernels: Callable[[], Iterable[Kernel]]) -> None:
        """Takes note of kernels that may be loaded soon."""

    @property
    def _description(self) -> _C.Gpu:
        target = self.target
        threads = 2**32 - 1 if target.vendor == "hip" else 2**62  # HIP counts a grid in threads
        return _C.Gpu(self.units, target.wave_size, target.xcds, target.l2_mib << 20, threads, self.bytes_per_clock)

    def _stream(self) -> int:
        return 0

    @abstractmethod
    def _build(self, kernel: Kernel) -> Any: ...

    @abstractmethod
    def _load(self, kernel: Kernel, built: Any) -> _C.Kernel: ...


class Driven(Device):
    """One of a vendor's driver."""

    def __init__(self, name: str, target: str, units: int, memory: torch.device, index: int) -> None:
        super().__init__(name, target, units, memory)
        self._index = index

    def best(self, ranked: list[Solution]) -> Solution:
        return spills.put_last(ranked)[0]

    def foresee(self, kernels: Callable[[], Iterable[Kernel]]) -> None:
        background.wish_for(self.target.arch, kernels)

    def _build(self, kernel: Kernel) -> Binary:
        return kernel.compile(self.target.arch)

    def _load(self, kernel: Kernel, built: Binary) -> _C.Kernel:
        vendor = self.target.vendor
        dynamic_bytes = built.shared_bytes if vendor == "cuda" else 0
        return libraries.driver(vendor).load(built.code, kernel.name, self._index, dynamic_bytes, self.target.has_pdl)


class Gpu(Driven):
    def __init__(self, index: int) -> None:
        found = torch.cuda.get_device_properties(index)
        target = found.gcnArchName if torch.version.hip else f"sm_{found.major}{found.minor}"
        name = f"{found.name} ({find_target(target).arch})"
        super().__init__(name, target, found.multi_processor_count, torch.device("cuda", index), index)
        if getattr(found, "clock_rate", 0):  # torch 2.8 does not tell
            self.bytes_per_clock = 2 * found.memory_clock_rate * found.memory_bus_width / 8 / found.clock_rate

    def launcher(self, catalogue: "_C.Catalogue") -> _C.Launcher:
        stream = partial(torch._C._cuda_getCurrentRawStream, self._index)
        return _C.Launcher(self._description, catalogue, stream, self._allocate)


class Simulated(Device):
    # Few, so that a small problem still makes a persistent block take several tiles.
    _UNITS = 3

    def __init__(self, target: str) -> None:
        super().__init__(f"simulator ({target})", target, self._UNITS, torch.device("cpu"))

    def foresee(self, kernels: Callable[[], Iterable[Kernel]]) -> None:
        """Its cores are the ones that it runs on."""

    def _build(self, kernel: Kernel) -> Path:
        return simulator.build_kernel(kernel.source, self.target)

    def _load(self, kernel: Kernel, built: Path) -> _C.Kernel:
        return _C.simulated_kernel(built)
