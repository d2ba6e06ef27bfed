"""A model of instruction issue on one CDNA compute unit, which runs a loop on every resident wave.

CDNA leaves data hazards to s_waitcnt and s_nop, so no register is tracked, and no value. The model therefore cannot see
a wrong result, a missing wait, a bank conflict or a cache miss. docs/hardware.md says how far to trust it.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.amd.instructions import LANES, Instruction
from benchmarks.amd.loops import Program

SIMDS = 4
_TURN = 4  # cycles between a SIMD's chances to issue: one instruction of each wave, and one for each port
_WARM_UP, _COUNTED = 20_000, 160_000  # cycles
_STAGGER = 500  # cycles between the starts of two blocks, which would otherwise run in step


@dataclass(frozen=True, kw_only=True)
class Chip:
    """Times are in cycles, and rates in bytes or FLOPs a cycle."""

    simd_flops: int  # of 16-bit products
    matrix_issue: int = 4  # for which an MFMA keeps vector instructions out
    transcendental: int = 16
    packed_delay: int = 12  # packed fp32 cannot run beside an MFMA, and waits this long after one
    lds_rate: int = 128
    port_rate: int = 64  # between a SIMD and LDS, and between the compute unit and its cache
    backlog: int = 128  # of queued transfers, beyond which a wave cannot issue another
    lds_latency: int = 64
    scalar_latency: int = 200
    memory_latency: int = 800
    restart: int = 16  # after a barrier or a taken branch
    # These two are the whole GPU's, and are fitted to the published speeds of aiter's and HipKittens' kernels.
    full_tflops: int | None = None
    atomic_gb_s: int = 1300


CHIPS = {
    "gfx90a": Chip(simd_flops=256),  # gfx942 with matrix pipes of half the rate; checked against no peer
    "gfx942": Chip(simd_flops=512, full_tflops=555),
    "gfx950": Chip(simd_flops=1024, matrix_issue=8, transcendental=8, lds_rate=256, full_tflops=1380),
}


@dataclass(frozen=True)
class Modelled:
    shares: dict[str, float]  # of the SIMDs' time, by what they did or waited for; the matrix pipe hides all else
    loaded: float  # bytes a cycle
    tflops: float | None

    @property
    def busy(self) -> float:
        return self.shares.get("matrix", 0.0)


@dataclass
class _Wave:
    program: Program
    block: list["_Wave"]
    ready: int
    issued: int = 0
    priority: int = 0
    parked: bool = False
    state: str = "start"
    counters: dict[str, list[int]] = field(default_factory=lambda: {"vmcnt": [], "lgkmcnt": []})

    def place(self) -> int:
        """In the loop; negative on the way there."""
        place = self.issued - len(self.program.entry)
        return place if place < 0 else place % len(self.program.loop)

    def instruction(self) -> Instruction:
        place = self.place()
        return (self.program.entry if place < 0 else self.program.loop)[place]

    def expect(self, counter: str, cycle: int) -> None:
        self.counters[counter].append(max([cycle, *self.counters[counter][-1:]]))  # transfers end in order


@dataclass
class _Simd:
    waves: list[_Wave] = field(default_factory=list)
    matrix: int = 0  # each is the cycle at which it is free
    vector: int = 0
    lds: int = 0


class _ComputeUnit:
    """With `matrix_first`, an MFMA beats an older wave's vector instruction."""

    def __init__(self, chip: Chip, halves: Sequence[Program], waves: int, blocks: int, matrix_first: bool) -> None:
        self.chip, self.matrix_first = chip, matrix_first
        self.simds = [_Simd() for _ in range(SIMDS)]
        self.lds = self.memory = 0  # as a SIMD's are
        self.loaded = 0
        for b in range(blocks):
            block: list[_Wave] = []
            for w in range(waves):
                block.append(_Wave(halves[2 * w // waves], block, ready=_STAGGER * b))
                self.simds[(b * waves + w) % SIMDS].waves.append(block[-1])

    def rank(self, wave: _Wave) -> tuple[int, bool]:
        return -wave.priority, self.matrix_first and wave.instruction().kind != "matrix"

    def obstacle(self, simd: _Simd, wave: _Wave, x: Instruction, now: int) -> str | None:
        if x.port == "vector":
            matrix = {"matrix": simd.matrix, "packed": simd.matrix + self.chip.packed_delay}.get(x.kind, 0)
            return "vector" if now < max(simd.vector, matrix) else None
        if x.port == "lds" and simd.lds - now > self.chip.backlog:
            return "LDS queue"
        if x.port == "memory" and self.memory - now > self.chip.backlog:
            return "memory queue"
        if x.kind == "wait":
            for counter, allowed in re.findall(r"(vmcnt|lgkmcnt)\((\d+)\)", x.text):
                ends = wave.counters[counter]
                if len(ends) > int(allowed) and ends[-1 - int(allowed)] > now:
                    return "memory wait" if counter == "vmcnt" else "LDS wait"
        return None

    def issue(self, simd: _Simd, wave: _Wave, x: Instruction, now: int) -> None:
        chip = self.chip
        wave.ready = now + _TURN + chip.restart * (wave.place() in wave.program.jumps)
        wave.issued += 1
        wave.state = f"{x.port} issue" if x.port in ("lds", "memory") else "scalar"
        if x.kind == "matrix":
            simd.matrix = now + x.size // chip.simd_flops // (2 if re.search(r"[fb][pf]8", x.text) else 1)
            simd.vector = now + chip.matrix_issue
        elif x.port == "vector":
            simd.vector = now + (chip.transcendental if x.kind == "transcendental" else _TURN)
        elif x.port == "lds":
            start, addresses = max(now, simd.lds), 4 * LANES * (x.kind == "lds write")
            self.lds = max(self.lds, now) + x.size // chip.lds_rate
            simd.lds = max(start + (x.size + addresses) // chip.port_rate, self.lds)
            wave.expect("lgkmcnt", simd.lds + chip.lds_latency)
        elif x.port == "memory":
            self.memory = max(self.memory, now) + x.size // chip.port_rate
            self.loaded += x.size * (x.kind == "load")
            if "lds" in x.text:
                self.lds = max(self.lds, now) + x.size // chip.lds_rate
            wave.expect("vmcnt", self.memory + chip.memory_latency)
        elif x.kind == "scalar load":
            wave.expect("lgkmcnt", now + chip.scalar_latency)
        elif x.kind == "nop":
            wave.ready += _TURN * x.size
        elif x.kind == "priority":
            wave.priority = x.size
        elif x.kind == "barrier":
            wave.parked, wave.state = True, "barrier"
            if all(other.parked for other in wave.block):
                for other in wave.block:
                    other.parked, other.ready = False, now + chip.restart

    def take_turn(self, simd: _Simd, now: int) -> list[str]:
        """Gives what the turn is spent on, in equal parts."""
        used = set()
        for wave in sorted(simd.waves, key=self.rank):  # ties go to the oldest
            x = wave.instruction()
            if wave.parked or now < wave.ready or (x.port != "none" and x.port in used):
                continue
            if obstacle := self.obstacle(simd, wave, x, now):
                wave.state = obstacle
            else:
                used.add(x.port)
                self.issue(simd, wave, x, now)
        if now < max(simd.matrix, simd.vector):
            return ["matrix" if now < simd.matrix else "vector"]
        return [wave.state for wave in simd.waves if wave.state != "barrier"] or [
            "barrier" if simd.waves else "no wave"
        ]

    def run(self, start: int, cycles: int) -> dict[str, float]:
        self.loaded = 0
        spent = Counter(
            tuple(self.take_turn(simd, now)) for now in range(start, start + cycles, _TURN) for simd in self.simds
        )
        shares: dict[str, float] = {}
        for causes, turns in spent.items():
            for cause in causes:
                shares[cause] = shares.get(cause, 0) + turns / spent.total() / len(causes)
        return shares


def _tflops(chip: Chip, halves: Sequence[Program], busy: float) -> float | None:
    """Power holds the clock down, so speed goes as the root of the utilisation, until the atomics limit it."""
    if chip.full_tflops is None:
        return None
    flops, added = (sum(half.total(kind) for half in halves) for kind in ("matrix", "atomic"))
    return min(chip.full_tflops * math.sqrt(busy), flops / added * chip.atomic_gb_s / 1000 if added else math.inf)


def run(chip: Chip, halves: Sequence[Program], waves: int, blocks: int) -> Modelled:
    """Blocks of `waves` each. How a SIMD chooses between two waves is not known, so the worse of two rules counts."""

    def under(matrix_first: bool) -> Modelled:
        unit = _ComputeUnit(chip, halves, waves, blocks, matrix_first)
        unit.run(0, _WARM_UP)
        shares = unit.run(_WARM_UP, _COUNTED)
        return Modelled(shares, unit.loaded / _COUNTED, _tflops(chip, halves, shares.get("matrix", 0)))

    return min(under(False), under(True), key=lambda modelled: modelled.busy)
