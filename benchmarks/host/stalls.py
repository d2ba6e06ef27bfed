"""How long a model waits for kernels: from an empty cache, and then on other lengths of the same kinds of call."""

import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.host.model import Llama
from flash_ck.backends.kernels.devices import Device

Prompts = tuple[int, int, bool]  # batch, length, and whether they are padded

_FIRST_PROMPTS: Sequence[Prompts] = [
    (1, 17, False),
    (1, 200, False),
    (1, 1024, False),
    (1, 3000, False),
    (4, 512, False),
    (2, 90, True),
    (4, 700, True),
    (8, 2048, True),
    (32, 300, True),
]
_PAUSE_SECONDS = 10
_NEW_TOKENS = 8


def _waits(steps: Sequence[Callable[[], Any]]) -> dict[str, float]:
    """Runs the steps, and counts the time that this thread spends getting kernels."""
    waits, load, thread = [0.0], Device.load, threading.current_thread()

    def timed_load(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        loaded = load(*args, **kwargs)
        if threading.current_thread() is thread:
            waits.append(time.perf_counter() - start)
        return loaded

    took = []
    with mock.patch.object(Device, "load", timed_load), torch.autograd.set_multithreading_enabled(False):
        for step in steps:
            start = time.perf_counter()
            step()
            took.append(time.perf_counter() - start)
    return {"s waited": sum(waits), "s longest wait": max(waits), "s in all": sum(took), "s longest step": max(took)}


def _workload(device: torch.device, tiny: bool) -> dict[str, dict[str, float]]:
    model, draw = Llama(device, tiny), random.Random(0)

    def steps(training_steps: int, prompts: Sequence[Prompts]) -> list[Callable[[], Any]]:
        training = [partial(model.train, draw.randint(256, 4096), draw) for _ in range(training_steps)]
        return [*training, *(partial(model.generate, *each, _NEW_TOKENS) for each in prompts)]

    first = _waits(steps(30, _FIRST_PROMPTS))
    time.sleep(0 if tiny else _PAUSE_SECONDS)
    drawn = [(draw.randint(1 + padded, 12), int(2 ** draw.uniform(3, 12)), padded) for padded in (False, True) * 5]
    later = _waits(steps(10, [(1, 1024, False), (1, 1031, False), *drawn]))
    return {"from an empty cache": first, f"other lengths, {_PAUSE_SECONDS} s later": later}


def measure(device: torch.device, tiny: bool) -> Iterator[tuple[str, dict[str, float]]]:
    # Builds in the background may still be writing there.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # NVRTC and hipRTC keep caches of their own.
        caches = {name: f"{folder}/{name}" for name in ("FLASH_CK_CACHE_DIR", "CUDA_CACHE_PATH", "AMD_COMGR_CACHE_DIR")}
        results = Path(folder, "results.json")
        command = [sys.executable, "-m", __name__, str(results), device.type, "tiny" if tiny else "full"]
        subprocess.run(command, env=os.environ | caches, cwd=Path(__file__).parents[2], check=True)
        yield from json.loads(results.read_text()).items()


if __name__ == "__main__":
    output, device_type, size = sys.argv[1:]
    Path(output).write_text(json.dumps(_workload(torch.device(device_type), size == "tiny")))
