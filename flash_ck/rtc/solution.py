"""A problem, a target and a tiling: all that it takes to write a kernel's instantiation."""

import math
from dataclasses import dataclass
from functools import cached_property

from flash_ck.rtc import helpers
from flash_ck.rtc.binary import Binary
from flash_ck.rtc.kernel import Kernel, instantiate
from flash_ck.rtc.problem import FP8, Problem
from flash_ck.rtc.targets import Target
from flash_ck.rtc.tiling import Tiling

_GROUP_THREADS, _GROUP_ROWS = 128, 64  # of a Hopper warpgroup
_SWIZZLE_BYTES = 128
_STORED_ROWS = 16  # a wave stores its own
_PAGE_RUN = 16  # it divides every tile of keys, and the page sizes that servers use


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Of one call. Where a side is packed, as in a varlen call, its count is that of the whole batch's tokens."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    packed_queries: bool = False
    packed_keys: bool = False

    def query_slots(self, tile: int) -> int:
        return self._slots(self.queries, self.packed_queries, tile)

    def key_slots(self, tile: int) -> int:
        return self._slots(self.keys, self.packed_keys, tile)

    def _slots(self, tokens: int, packed: bool, tile: int) -> int:
        """The tiles of one head as attention/schedule.h numbers them, empty ones included."""
        return tokens // tile + self.batch + 2 if packed else self.batch * -(-tokens // tile)


@dataclass(frozen=True)
class Solution:
    """One way to solve a problem on a target. These come from `Problem.solutions`."""

    problem: Problem
    _target: Target
    _tiling: Tiling

    @property
    def name(self) -> str:
        return self._tiling.name

    @property
    def target(self) -> str:
        return self._target.arch

    @property
    def pipeline(self) -> str:
        return self._tiling.pipeline

    @property
    def packed_heads(self) -> int:
        """The query heads in each tile: as many of the problem's as divide them and fit."""
        most = self.problem.packed_heads
        return max(count for count in range(1, min(most, self._tiling.queries) + 1) if most % count == 0)

    @property
    def tile_queries(self) -> int:
        return self._tiling.queries // self.packed_heads

    @property
    def tile_keys(self) -> int:
        return self._tiling.keys

    @property
    def threads(self) -> int:
        if self.pipeline == "portable":
            return self._tiling.waves * self._target.wave_size
        return _GROUP_THREADS * (1 + (2 if self.problem.op == "bwd" else self._tiling.queries // _GROUP_ROWS))

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """In the order of their launches: one, or for "bwd" three, of which the main one is the second."""
        if self.problem.op != "bwd":
            return (self._kernel,)
        prepare, finish = helpers.backward_ends(self.problem, self._tiling)
        return prepare, self._kernel, finish

    def blocks(self, sizes: Sizes, splits: int = 1) -> tuple[int, ...]:
        """Each kernel's grid, which is also its `work_items`. Hopper's main kernels take any smaller grid too."""
        query_tiles = sizes.query_slots(self.tile_queries) * sizes.heads
        if self.problem.op != "bwd":
            return (query_tiles // self.packed_heads * splits,)
        return query_tiles, sizes.key_slots(self.tile_keys) * sizes.kv_heads * splits, query_tiles

    def workspaces(self, sizes: Sizes) -> dict[str, int]:
        """The bytes of scratch memory that each of these parameters must point to. It need not be cleared."""
        if self.problem.op != "bwd":
            return {}
        # As in pipelines/workspace.h.
        statistics, turnstiles = 7 if helpers.folds_statistics(self.problem, self._tiling) else 3, 8
        dq_columns = -(-self.problem.head_dim // 32) * 32
        words = {"statistics": statistics * self.tile_queries, "dq_sums": dq_columns * self.tile_queries}
        tiles = self.blocks(sizes)[0]
        found = {name: 4 * count * tiles for name, count in words.items()}
        return found | ({"turns": 4 * turnstiles * (1 + tiles)} if self.problem.deterministic else {})

    @property
    def tensor_boxes(self) -> dict[str, tuple[int, int, int, int]]:
        """Hopper's tensor maps, by parameter: each one's box along (column, head, token, batch entry or page)."""
        if self.pipeline != "hopper":
            return {}
        problem = self.problem
        columns = _SWIZZLE_BYTES // (1 if problem.dtype in FP8 else 2)
        keys = (columns, 1, math.gcd(self.tile_keys, problem.page_size), 1)
        boxes = {"q": (columns, self.packed_heads, self.tile_queries, 1), "k": keys, "v": keys}
        if problem.op == "bwd":
            boxes["dout"] = boxes["q"]
        if self._stages_output:
            boxes["out"] = (_SWIZZLE_BYTES // 2, 1, _STORED_ROWS, 1)
        return boxes

    def source(self) -> str:
        """The instantiation, as text. For "bwd", that of the main kernel."""
        return self._kernel.source

    def compile(self) -> Binary:
        """Compiles `source()`, or reads it from the cache."""
        return self._kernel.compile(self.target)

    @property
    def _stages_output(self) -> bool:
        problem = self.problem
        return self._tiling.stages_output and problem.op == "fwd" and self.packed_heads == 1

    @property
    def _page_run(self) -> int:
        """The keys that share a look at the block table. Only a lone wave has lanes that copy several rows of a run."""
        if not (page_size := self.problem.page_size):
            return 0
        return _PAGE_RUN if self._tiling.waves == 1 and page_size % _PAGE_RUN == 0 else 1

    @cached_property
    def _kernel(self) -> Kernel:
        problem, tiling, backward = self.problem, self._tiling, self.problem.op == "bwd"
        partial = problem.op == "splitkv" or problem.split_heads
        types: dict[str, object] = {
            "Element": problem.dtype,
            "Output": "float32" if partial else "bfloat16" if problem.dtype in FP8 else problem.dtype,
            "Bias": problem.bias_dtype,
            "Mask": problem.mask_dtype,
        }
        values = {
            "kHeadDim": problem.head_dim,
            "kValueDim": problem.value_dim,
            "kSoftcap": problem.softcap,
            "kAlibi": problem.alibi,
            "kDropout": problem.dropout,
            "kAlignedBias": problem.aligned_bias,
            "kAlignedMask": problem.aligned_mask,
            "kQueries": tiling.queries,
            "kKeys": tiling.keys,
            "kBlockSize": tiling.block_size,
            "kStages": tiling.stages,
            "kDies": self._target.dies,
        }
        if tiling.pipeline == "hopper":
            values |= {"kStagesOutput": self._stages_output, "kTakesTurns": tiling.takes_turns}
        else:
            values |= {"kWaves": tiling.waves, "kOccupancy": tiling.occupancy, "kAsync": tiling.asynchronous}
            values["kOnDemand"] = tiling.on_demand
            values["kPageRun"] = self._page_run
        if backward:
            summed = problem.bias_gradient == "summed"
            types["BiasGradient"] = problem.bias_gradient and ("float32" if summed else problem.bias_dtype)
            values |= {
                "kFoldsStatistics": helpers.folds_statistics(problem, tiling),
                "kSumsBiasGradient": summed,
                "kDeterministic": problem.deterministic,
                "kKeysInRegisters": tiling.keys_in_registers,
                "kTransposedImages": tiling.transposed_images,
                "kWavesPerKey": tiling.waves_per_key,
            }
        else:
            types |= {"CacheElement": problem.cache_dtype, "Sink": problem.sink_dtype}
            values |= {
                "kSplit": partial,
                "kFewQueries": tiling.suits.rows is not None,
                "kPaged": problem.page_size > 0,
                "kDescale": problem.descale,
                "kColumnMajorValues": problem.column_major_values,
                "kKeyLoadBytes": problem.key_load_bytes,
                "kValueLoadBytes": problem.value_load_bytes,
                "kPackedHeads": self.packed_heads,
                "kWidensLate": tiling.widens_late,
                "kQueriesInRegisters": tiling.queries_in_registers,
            }
        direction = "backward" if backward else "forward"
        return instantiate(
            tiling.pipeline.title() + direction.title(),
            f"pipelines/{tiling.pipeline}/{direction}.h",
            threads=self.threads,
            params="HopperParams" if tiling.pipeline == "hopper" else "AttentionParams",
            types=types,
            values=values,
            mods=problem.mods,
        )
