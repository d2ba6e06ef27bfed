"""Times what the host costs, beside PyTorch with cuDNN's attention off, since that plans anew for each shape.

calls: microseconds until an eager call returns. llama: a 1.1B model's tokens a second, through transformers.
packed: its compiled step on packed documents. stalls: the seconds that it waits for kernels in a new process.
Compare figures only within one run.
"""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import machine

_PARTS = ("calls", "llama", "packed", "stalls")
_ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.host", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="+", choices=[*_PARTS, "all"])
    add("-o", "--output", type=Path, default=Path("build/host.json"), help="default: %(default)s")
    add("--tiny", action="store_true", help="run everything once at a tiny size, on the CPU if there is no GPU")
    options = parser.parse_args(arguments)
    device = machine.device(parser, options.tiny)
    environment = machine.environment(device)
    print(", ".join(f"{name} {value}" for name, value in environment.items()), flush=True)

    results: dict[str, Any] = {**environment, "tiny": options.tiny, "parts": {}}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name in _PARTS if "all" in options.parts else options.parts:
        part = importlib.import_module(f"benchmarks.host.{name}")  # `calls` does without transformers
        # The other parts time a warm process, which no compiler competes with.
        steady = {} if name == "stalls" else {"FLASH_CK_BACKGROUND_BUILDS": "0"}
        with sdpa_kernel(_ALL_BUT_CUDNN), mock.patch.dict(os.environ, steady):
            for title, figures in part.measure(device, options.tiny):
                columns = (f"{value:9.2f} {unit}" for unit, value in figures.items())
                print(f"{name:<7}{title:<44}", *columns, flush=True)
                results["parts"].setdefault(name, {})[title] = figures
                options.output.write_text(json.dumps(results, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
