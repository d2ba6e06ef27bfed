"""A whole model's tokens a second, by "ck" and by "sdpa". No round meets a length that an earlier one did."""

import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.host.model import Llama

Rates = dict[str, float]  # tokens a second, by what is counted

_NEW_TOKENS = 32


def _generate(model: Llama, batch: int, longest: int, number: int) -> Rates:
    prefill, decode = model.generate(batch, longest - number * _NEW_TOKENS, batch > 1, _NEW_TOKENS)
    return {
        "in all": batch * _NEW_TOKENS / (prefill + decode),
        "after the prompt": batch * (_NEW_TOKENS - 1) / decode,
    }


def _train(model: Llama, number: int) -> Rates:
    length = 4096 - 8 * number
    return {"forward and backward": length / model.train(length, random.Random(number))}


def _race(model: Llama, step: Callable[[int], Rates], rounds: int) -> dict[str, Rates]:
    """Each implementation's medians. Round 0 warms up."""
    samples: dict[str, list[Rates]] = {"ck": [], "sdpa": []}
    for number in range(1 + rounds):
        for name in sorted(samples, reverse=number % 2 == 1):
            model.attend_by(name)
            samples[name].append(step(number))
    return {
        name: {counted: statistics.median(rates[counted] for rates in timed) for counted in warm_up}
        for name, (warm_up, *timed) in samples.items()
    }


def measure(device: torch.device, tiny: bool) -> Iterator[tuple[str, dict[str, float]]]:
    model = Llama(device, tiny)
    for title, step in {
        "generate, batch 1": partial(_generate, model, 1, 512),
        "generate, 16 padded to 4k": partial(_generate, model, 16, 4096),
        "4k packed tokens": partial(_train, model),
    }.items():
        rates = _race(model, step, rounds=1 if tiny else 9)
        for counted in rates["ck"]:
            ours, theirs = rates["ck"][counted], rates["sdpa"][counted]
            yield f"{title}, {counted}", {"ck tokens/s": ours, "sdpa tokens/s": theirs, "ratio": ours / theirs}
