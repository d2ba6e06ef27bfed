"""Runs one case: prepares each contender, checks that they agree, and races them."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.suites import Case
from benchmarks.workloads import Inputs, Workload, random_inputs
from flash_ck.cli import timing

# Right bf16 results differ by under 1% in norm. This only guards against timing the wrong thing.
_AGREEMENT = 0.03


@dataclass(frozen=True)
class Measurement:
    seconds: float
    flops: float
    cache_bytes: int | None  # read by a decoding call
    peak_bytes: int | None  # of a forward pass, or of a forward and a backward pass


@dataclass
class Row:
    case: str
    direction: str
    measured: dict[str, Measurement] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # peers, and why
    faults: dict[str, str] = field(default_factory=dict)  # failures of ours, and results that disagree


def _prepare(
    contender: Contender, work: Workload, x: Inputs, direction: str
) -> Callable[[], Tensor | Sequence[Tensor]]:
    if direction == "fwd":
        return contender.bind(work, x)
    trained = ["q", "k", "v", *(["bias"] if work.bias == "trained" else []), *(["table"] if work.table else [])]
    leaves = {name: getattr(x, name).detach().requires_grad_() for name in trained}
    call = contender.bind(work, replace(x, **leaves))
    if not contender.attends:
        return call
    out = call()
    dout = x.dout.transpose(1, 2) if contender.heads_first else x.dout
    return functools.partial(torch.autograd.grad, out, list(leaves.values()), dout, retain_graph=True)


def _difference(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = zip(results, expected, strict=True)
    return float(torch.stack([(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max())


@dataclass(frozen=True)
class Runner:
    device: torch.device
    effort: timing.Effort
    tiny: bool

    def _workload(self, case: Case, contender: Contender) -> Workload:
        work = replace(case.workload, **contender.changes)
        return work.tiny() if self.tiny else work

    def compile_ahead(self, cases: Sequence[Case]) -> None:
        """Calls each of our kernels once, from many threads, so that their compilations overlap."""

        def call(case: Case, contender: Contender, direction: str) -> None:
            work = self._workload(case, contender)
            # A failure is reported when its case runs. Backward passes would otherwise queue for one thread.
            with contextlib.suppress(Exception), torch.autograd.set_multithreading_enabled(False):
                _prepare(contender, work, random_inputs(work, self.device), direction)()

        jobs = [
            (case, contender, direction)
            for case in cases
            for contender in (CONTENDERS[name] for name in case.contenders)
            for direction in case.directions
            if contender.ours and not contender.traces
        ]
        for context in dict.fromkeys(contender.context for _, contender, _ in jobs):  # a context is the whole process's
            with context(), ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
                for job in jobs:
                    if job[1].context is context:
                        pool.submit(call, *job)

    def run(self, case: Case, direction: str) -> Row:
        if self.device.type != "cuda":
            return self._run(case, direction)
        torch.cuda.synchronize()  # a fault in an earlier kernel ends the run here
        torch.cuda.empty_cache()
        # A backward pass can be captured only on its forward pass's stream. On its thread, it sees the same settings.
        with torch.cuda.stream(_side_stream()), torch.autograd.set_multithreading_enabled(False):
            return self._run(case, direction)

    def _run(self, case: Case, direction: str) -> Row:
        row, on_gpu = Row(case.name, direction), self.device.type == "cuda"
        works = {name: self._workload(case, CONTENDERS[name]) for name in case.contenders}
        inputs = {
            work: [random_inputs(work, self.device) for _ in range(1 if self.tiny else work.copies())]
            for work in dict.fromkeys(works.values())
        }
        timers: dict[str, timing.Timer] = {}
        peaks: dict[str, int] = {}
        results: dict[str, Sequence[Tensor]] = {}

        def enter(name: str, contender: Contender, work: Workload) -> None:
            prepare = functools.partial(_prepare, contender, work, direction=direction)
            calls = [prepare(x) for x in inputs[work]]
            result = calls[0]()
            if isinstance(result, Tensor):
                result = [result.transpose(1, 2) if contender.heads_first else result]
            if on_gpu:
                peaks[name] = timing.peak_bytes(lambda: prepare(inputs[work][0])())
            timers[name] = timing.GraphTimer(calls) if on_gpu else timing.host_timer(calls, contender.context)
            if contender.attends:
                results[name] = result

        for name, work in works.items():
            contender = CONTENDERS[name]
            try:
                with contender.context(), warnings.catch_warnings():
                    warnings.simplefilter("default" if contender.ours else "ignore")
                    enter(name, contender, work)
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
                if contender.ours:
                    row.faults[name] = reason
                else:
                    row.skipped[name] = reason.splitlines()[0][:160]

        for name, result in results.items():
            first = next(other for other in results if works[other] == works[name])
            if name != first and not works[name].dropout:
                difference = _difference(result, results[first])
                if not difference < _AGREEMENT:
                    row.faults[name] = f"its result differs from {first}'s by {difference:.3f} of the norm"

        for name, seconds in timing.race(timers, self.effort).items():
            cache_bytes = works[name].cache_bytes() if works[name].layout == "decode" else None
            row.measured[name] = Measurement(seconds, works[name].flops(direction), cache_bytes, peaks.get(name))
        return row


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
