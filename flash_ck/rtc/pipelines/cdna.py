"""CDNA's own pipeline: a ping-pong forward pass, and a backward pass that works in the shadow of its products."""

from typing import ClassVar

from flash_ck.rtc.pipelines import cdna_tiles
from flash_ck.rtc.pipelines.features import Features
from flash_ck.rtc.pipelines.portable import Portable
from flash_ck.rtc.pipelines.tiling import Tiling

_SIMDS = 4


class Cdna(Portable):
    """It is launched as the portable one is, and shares its copies."""

    name = "cdna"
    tables: ClassVar = {"cdna2": cdna_tiles.CDNA3, "cdna3": cdna_tiles.CDNA3, "cdna4": cdna_tiles.CDNA4}
    fp32_tables: ClassVar = {}
    jvp_tables: ClassVar = {}

    def resident_blocks(self, tiling: Tiling) -> int:
        return _SIMDS * tiling.occupancy // tiling.waves

    def _looks_up_runs(self, tiling: Tiling) -> bool:
        """It looks a tile ahead, and holds the pages of two runs until then."""
        return tiling.keys == 32

    def _own_refusal(self, problem: Features, tiling: Tiling) -> str | None:
        if problem.indexed or problem.shared_values:
            return "it streams runs of keys, and values of their own"
        if problem.op != "bwd" and tiling.asynchronous and (problem.head_dim % 32 or problem.value_dim % 32):
            return "its loads straight into LDS need head dims that are multiples of 32"
        if tiling.asynchronous and problem.reworks_values:
            return "these keys and values have to go through registers"
        return None
