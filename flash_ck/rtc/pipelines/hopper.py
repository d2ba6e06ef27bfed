"""The pipeline on wgmma and TMA: a producer warpgroup, and one to four consumers."""

import math
from typing import ClassVar

from flash_ck.rtc.pipelines import jvp_tiles, nvidia_tiles
from flash_ck.rtc.pipelines.features import FP8, Features
from flash_ck.rtc.pipelines.pipeline import Box, Pipeline
from flash_ck.rtc.pipelines.tiling import Tiling
from flash_ck.rtc.toolchain.targets import Target

_GROUP_THREADS, _GROUP_ROWS = 128, 64  # of a warpgroup
_SWIZZLE_BYTES, _SWIZZLE_ROWS = 128, 8  # what TMA loads must be whole periods of its swizzle
_WAVE_ROWS = 16
_PANEL = 64  # the 16-bit columns of one period


class Hopper(Pipeline):
    name, params, persistent = "hopper", "HopperParams", True
    tables: ClassVar = {"hopper": nvidia_tiles.HOPPER}
    jvp_tables: ClassVar = {"hopper": jvp_tiles.HOPPER}

    def threads(self, problem: Features, target: Target, tiling: Tiling) -> int:
        consumers = 2 if problem.op == "bwd" else tiling.queries // _GROUP_ROWS * tiling.waves_per_query
        return _GROUP_THREADS * (1 + consumers + _needs_gathering(problem))

    def wave_rows(self, problem: Features, tiling: Tiling) -> int:
        return _WAVE_ROWS

    def resident_blocks(self, tiling: Tiling) -> int:
        return 1

    def may_fold(self, problem: Features, tiling: Tiling) -> bool:
        small_call = problem.op == "fwd" and problem._most_rows == tiling.queries == 2 * _GROUP_ROWS
        return small_call and _GROUP_ROWS % tiling.packed_heads(problem) == 0

    def folds_statistics(self, problem: Features) -> bool:
        # That takes eight registers, which beside a bias or mask wide heads do not have: spills cost them a fifth.
        return not ((problem.bias_dtype or problem.loads_mask) and max(problem.head_dim, problem.value_dim) > 128)

    def dq_columns(self, problem: Features) -> int:
        # Past two panels, the warpgroups take 16 each.
        return -(-problem.head_dim // 16) * 16 if problem.head_dim <= 2 * _PANEL else super().dq_columns(problem)

    def tensor_boxes(self, problem: Features, tiling: Tiling) -> dict[str, Box]:
        columns, heads = _SWIZZLE_BYTES // (1 if problem.dtype in FP8 else 2), tiling.packed_heads(problem)
        keys = (columns, 1, _piece_keys(problem, tiling), 1)
        boxes = {"q": (columns, heads, tiling.tile_queries(problem) // (1 + self.may_fold(problem, tiling)), 1)}
        if not _needs_gathering(problem):
            boxes |= {"k": keys, "v": keys}
        if problem.op == "bwd":
            boxes["dout"] = boxes["q"]
        if _stages_output(problem, tiling):
            boxes["out"] = (_SWIZZLE_BYTES // 2, heads, _WAVE_ROWS // heads, 1)  # a wave stores its own
        return boxes

    def _own_refusal(self, problem: Features, tiling: Tiling) -> str | None:
        if tiling.optimistic and (problem.max_logits or problem.dtype in FP8):
            return "it finds no maxima, and widens no values"
        if problem.shared_values:
            if not tiling.shared_values:
                return "it reads the values from a tile of their own"
            if problem.value_dim % _PANEL or (_needs_gathering(problem) and problem.head_dim % _PANEL):
                return f"the two parts of a key must be whole panels of {_PANEL} columns"
            return None
        if problem.indexed:
            return "TMA cannot gather chosen keys"
        if problem.cache_dtype != problem.dtype:
            return "TMA cannot widen an fp8 cache"
        if problem.page_size % _SWIZZLE_ROWS:
            return f"TMA needs pages of a multiple of {_SWIZZLE_ROWS} tokens"
        if problem.column_major_values or problem.loads_pieces:
            return "TMA needs rows of whole, aligned 16-byte cells"
        return None

    def _header(self, problem: Features, tiling: Tiling) -> str:
        return "wide_forward" if tiling.waves_per_query > 1 else super()._header(problem, tiling)

    def _own_config(self, problem: Features, tiling: Tiling) -> dict[str, int]:
        pieces = {"kPieceKeys": _piece_keys(problem, tiling)}
        if tiling.waves_per_query > 1:
            return pieces | {"kGathers": _needs_gathering(problem)}
        return pieces | {
            "kStagesOutput": _stages_output(problem, tiling),
            "kPingPong": tiling.ping_pong,
            "kOptimistic": tiling.optimistic,
            "kQueryStages": tiling.query_stages,
        }


def _needs_gathering(problem: Features) -> bool:
    """Whether a warpgroup must copy the keys in place of TMA."""
    return problem.indexed or problem.cache_dtype != problem.dtype or problem.page_size % _SWIZZLE_ROWS > 0


def _piece_keys(problem: Features, tiling: Tiling) -> int:
    """That TMA loads at once: a tile's, or with pages, as many as never straddle one."""
    return tiling.keys if _needs_gathering(problem) else math.gcd(tiling.keys, problem.page_size)


def _stages_output(problem: Features, tiling: Tiling) -> bool:
    return tiling.stages_output and problem.op == "fwd" and 1 in (problem.packed_heads, tiling.packed_heads(problem))
