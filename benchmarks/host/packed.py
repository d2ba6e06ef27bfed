"""A compiled training step on packed documents: told only their positions, and told their lengths too."""

import itertools
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.host.model import Llama
from flash_ck.cli import timing

_TOKENS, _SHORTEST, _LONGEST = 16384, 256, 3000
_LAYERS = 2  # without the output layer, attention's share of the time is the whole model's


def measure(device: torch.device, tiny: bool) -> Iterator[tuple[str, dict[str, float]]]:
    layers, draw = Llama(device, tiny, _LAYERS).layers(), random.Random(0)
    compiled = torch.compile(layers, dynamic=False, backend="aot_eager" if tiny else "inductor")
    total, lengths = _TOKENS, []
    while total:
        lengths.append(min(draw.randint(_SHORTEST, _LONGEST), total))
        total -= lengths[-1]
    lengths = [2, 3] if tiny else lengths
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)

    def step(**told: Any) -> None:
        compiled(torch.ones_like(positions), position_ids=positions, use_cache=False, **told)[0].sum().backward()
        layers.zero_grad()
        torch.get_device_module(device).synchronize()

    told = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": _LONGEST, "max_length_k": _LONGEST}
    steps = {"by positions": partial(step), "by lengths": partial(step, **told)}
    timers = {name: timing.host_timer([each], torch.enable_grad) for name, each in steps.items()}
    seconds = timing.race(timers, timing.ONCE if tiny else timing.Effort(rounds=9, rest=0.08, span=0.05))
    figures = {f"ms {name}": took * 1e3 for name, took in seconds.items()}
    yield "16k tokens, compiled", figures | {"ratio": seconds["by positions"] / seconds["by lengths"]}
