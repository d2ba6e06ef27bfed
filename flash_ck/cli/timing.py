"""Fair timing. A GPU throttles on power within tens of milliseconds, which favours whoever runs first or briefest. So
each timing follows a rest and lasts about as long as its rivals', the order rotates, and the median counts."""

import contextlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

Calls = Sequence[Callable[[], Any]]  # the same work on different inputs
Timer = Callable[[float], float]  # runs for about so many seconds, and gives the seconds of one call


@dataclass(frozen=True)
class Effort:
    rounds: int
    rest: float  # seconds before each timing
    span: float  # seconds that a timing lasts, at the least


THOROUGH = Effort(rounds=5, rest=0.08, span=0.02)
QUICK = Effort(rounds=3, rest=0.02, span=0.004)
ONCE = Effort(rounds=1, rest=0.0, span=0.0)


class GraphTimer:
    """The GPU's time, free of the host's. The current stream must not be the default one."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls  # they own the memory that the graph reads
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        self._graph.capture_begin(capture_error_mode="relaxed")
        try:
            for call in calls:
                call()
        except Exception:
            with contextlib.suppress(RuntimeError):
                self._graph.capture_end()
            raise
        self._graph.capture_end()
        self._estimate = self._replay(1)

    def __call__(self, span: float) -> float:
        return self._replay(max(1, round(span / self._estimate))) / len(self._calls)

    def _replay(self, times: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()  # keeps the GPU busy while the timed replays are queued
        start.record()
        for _ in range(times):
            self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / times


def host_timer(calls: Calls, context: Callable[[], AbstractContextManager[Any]]) -> Timer:
    """The time until an eager call returns. On a GPU the work must be so small that the queue never fills."""

    def timer(span: float) -> float:
        took: list[float] = []
        with context():
            deadline = time.perf_counter() + span
            while not took or time.perf_counter() < deadline:
                start = time.perf_counter()
                calls[len(took) % len(calls)]()
                took.append(time.perf_counter() - start)
        return statistics.median(took)

    return timer


def race(timers: Mapping[str, Timer], effort: Effort) -> dict[str, float]:
    """Each contender's seconds a call."""
    names = list(timers)
    span = max([effort.span, *(timer(0) for timer in timers.values())])
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(effort.rounds if names else 0):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(effort.rest)
            samples[name].append(timers[name](span))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def peak_bytes(run: Callable[[], Any]) -> int:
    """The most GPU memory that `run` holds at once, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before
