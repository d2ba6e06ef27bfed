"""The instructions that a kernel's inner loop runs on a tile that is on no edge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.amd.instructions import Instruction

# A way round a loop earns this, less a point for each instruction. Masks and rescales do not pay, and are skipped.
_WORTH = {"matrix": 1000, "load": 100, "atomic": 100, "lds write": 100, "transcendental": 4}
_DECISIVE = 10_000


@dataclass(frozen=True)
class Program:
    entry: Sequence[Instruction]  # the barriers and priorities on the way into the loop
    loop: Sequence[Instruction]
    jumps: frozenset[int] = frozenset()  # where in the loop a branch is taken

    def total(self, kind: str) -> int:
        """The FLOPs or bytes of one lap."""
        return sum(x.size for x in self.loop if x.kind == kind)


class _Flow:
    """The control flow between single instructions, cut at its back edges."""

    def __init__(self, code: Sequence[Instruction]) -> None:
        self.code = code
        self.successors = [
            [i + 1] * (x.falls_through and i + 1 < len(code)) + ([] if x.target is None else [x.target])
            for i, x in enumerate(code)
        ]
        self.postorder: list[int] = []
        self.back_edges: set[tuple[int, int]] = set()
        stack, is_open = [(0, iter(self.successors[0]))], {0: True}
        while stack:
            at, rest = stack[-1]
            if (to := next(rest, None)) is None:
                self.postorder.append(stack.pop()[0])
                is_open[at] = False
            elif to not in is_open:
                stack.append((to, iter(self.successors[to])))
                is_open[to] = True
            elif is_open[to]:
                self.back_edges.add((at, to))

    def best_way(self, start: int, end: int, worth: Mapping[str, int]) -> list[int]:
        """Empty if there is none."""
        best = {start: (0, start)}
        for at in filter(best.__contains__, reversed(self.postorder)):
            score = best[at][0] + worth.get(self.code[at].kind, 0) - 1
            for to in self.successors[at]:
                if (at, to) not in self.back_edges and (to not in best or score > best[to][0]):
                    best[to] = score, at
        way = [end] if end in best else []
        while way and way[-1] != start:
            way.append(best[way[-1]][1])
        return way[::-1]

    def inner_laps(self) -> list[list[int]]:
        """The innermost loops that multiply, the worthiest first."""
        laps = [self.best_way(head, tail, _WORTH) for tail, head in sorted(self.back_edges)]
        laps = [lap for lap in laps if any(self.code[i].kind == "matrix" for i in lap)]
        laps = [lap for lap in laps if not any(other[0] in lap[1:] for other in laps)]
        return sorted(laps, key=lambda lap: sum(1 - _WORTH.get(self.code[i].kind, 0) for i in lap))

    def program(self, lap: list[int], barrier_worth: int) -> Program:
        entry = (self.code[i] for i in self.best_way(0, lap[0], {**_WORTH, "barrier": barrier_worth})[:-1])
        return Program(
            entry=[x for x in entry if x.kind in ("barrier", "priority")],
            loop=[self.code[i] for i in lap],
            jumps=frozenset(n for n, (i, to) in enumerate(pairwise([*lap, lap[0]])) if to != i + 1),
        )


def programs(code: Sequence[Instruction]) -> tuple[Program, Program]:
    """What each half of a block's waves runs: a loop of its own, or the same one after more barriers or fewer."""
    flow = _Flow(code)
    if not (laps := flow.inner_laps()):
        raise ValueError("the kernel has no loop with a matrix instruction")
    first, *others = laps
    for other in others:
        if not flow.best_way(first[0], other[0], {}) and not flow.best_way(other[0], first[0], {}):
            early, late = sorted([first, other])
            return flow.program(early, _DECISIVE), flow.program(late, _DECISIVE)
    return flow.program(first, -_DECISIVE), flow.program(first, _DECISIVE)
