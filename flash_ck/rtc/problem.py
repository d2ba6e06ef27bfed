"""A problem, and the solutions that a target has for it."""

from collections.abc import Iterator
from dataclasses import dataclass

from flash_ck.rtc import pipelines, spills
from flash_ck.rtc.pipelines.features import Features
from flash_ck.rtc.solution import Solution
from flash_ck.rtc.toolchain.targets import find_target


@dataclass(frozen=True, kw_only=True)
class Problem(Features):
    """A dtype is a torch dtype or its name. Lengths, strides, scales and windows are arguments of the launch."""

    def solutions(self, target: str) -> list[Solution["Problem"]]:
        """Best first. Raises ValueError, with the reasons, where there is none. Needs no GPU.

        A backward pass on CDNA is compiled to see which of its tiles fit the registers, if there is a compiler.
        """
        return spills.put_last(self._ranked(target))

    def refusals(self, target: str) -> dict[str, str]:
        """Why each of the target's other tilings for this head dim does not apply, by the tiling's name."""
        return {solution.name: refusal for solution, refusal in self._candidates(target) if refusal}

    def _ranked(self, target: str) -> list[Solution["Problem"]]:
        """By the tables alone."""
        serving = [solution for solution, refusal in self._candidates(target) if not refusal]
        if not serving:
            raise ValueError("; ".join(dict.fromkeys(self.refusals(target).values())))
        return list(dict.fromkeys(sorted(serving, key=lambda solution: solution._tiling.rank(self))))

    def _candidates(self, name: str) -> Iterator[tuple[Solution["Problem"], str | None]]:
        target = find_target(name)
        for pipeline in pipelines.of(target):
            for tiling in pipeline.tilings(self, target):
                yield Solution(self, target, pipeline, tiling), pipeline.refusal(self, target, tiling)
