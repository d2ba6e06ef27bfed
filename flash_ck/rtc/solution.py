"""A problem, a target, a pipeline and a tiling: all that it takes to write a kernel and to launch it."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

from flash_ck import _C
from flash_ck.rtc.pipelines import helpers
from flash_ck.rtc.pipelines.features import Features
from flash_ck.rtc.pipelines.pipeline import Box, Pipeline
from flash_ck.rtc.pipelines.tiling import Tiling
from flash_ck.rtc.toolchain.binary import Binary
from flash_ck.rtc.toolchain.kernel import Kernel
from flash_ck.rtc.toolchain.targets import Target

ProblemType = TypeVar("ProblemType", bound=Features)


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
        """The tiles of one head as the kernels number them, empty ones included."""
        return self._bound.query_slots(tile)

    def key_slots(self, tile: int) -> int:
        return self._bound.key_slots(tile)

    @property
    def _bound(self) -> _C.Sizes:
        return _C.Sizes(**asdict(self))


@dataclass(frozen=True)
class Solution(Generic[ProblemType]):
    """One way to solve a problem on a target. These come from `Problem.solutions`."""

    problem: ProblemType
    _target: Target
    _pipeline: Pipeline = field(repr=False)
    _tiling: Tiling

    @property
    def name(self) -> str:
        """Such as "portable 128x64 waves=8 asynchronous". Tuning results refer to a solution by this."""
        return f"{self.pipeline} {self._tiling.name}"

    @property
    def target(self) -> str:
        return self._target.arch

    @property
    def pipeline(self) -> str:
        return self._pipeline.name

    @property
    def packed_heads(self) -> int:
        """The query heads in each tile."""
        return self._tiling.packed_heads(self.problem)

    @property
    def tile_queries(self) -> int:
        return self._tiling.tile_queries(self.problem)

    @property
    def tile_keys(self) -> int:
        return self._tiling.keys

    @property
    def threads(self) -> int:
        return self._kernel.threads

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """In the order of their launches: one, or for "bwd" three, of which the main one is the second."""
        if self.problem.op != "bwd" or self._tiling.whole:
            return (self._kernel,)
        prepare, finish = self._backward_ends
        return prepare, self._kernel, finish

    def blocks(self, sizes: Sizes, splits: int = 1) -> tuple[int, ...]:
        """Each kernel's grid, which is also its `work_items`. Hopper's main kernels take any smaller grid too."""
        query_tiles = self._tiles.query_tiles(sizes._bound)
        if self.problem.op != "bwd":
            return (query_tiles * splits,)
        return query_tiles, self._tiles.key_tiles(sizes._bound) * splits, query_tiles

    def workspaces(self, sizes: Sizes) -> dict[str, int]:
        """The bytes of scratch memory that each of these parameters must point to. It need not be cleared."""
        if self.problem.op != "bwd":
            return {}
        statistics, dq_sums, turns = self._tiles.backward_workspaces(sizes._bound)
        return {"statistics": statistics, "dq_sums": dq_sums} | ({"turns": turns} if turns else {})

    @property
    def tensor_boxes(self) -> dict[str, Box]:
        """Hopper's tensor maps, by parameter: each one's box along (column, head, token, batch entry or page)."""
        return self._pipeline.tensor_boxes(self.problem, self._tiling)

    def source(self) -> str:
        """The instantiation, as text. For "bwd", that of the main kernel."""
        return self._kernel.source

    def compile(self) -> Binary:
        """Compiles `source()`, or reads it from the cache."""
        return self._kernel.compile(self.target)

    @cached_property
    def _kernel(self) -> Kernel:
        return self._pipeline.kernel(self.problem, self._target, self._tiling)

    @property
    def _backward_ends(self) -> tuple[Kernel, Kernel]:
        return helpers.backward_ends(self.problem, self._tiling, self._pipeline.workspace_config(self.problem))

    @property
    def _prepare_ahead(self) -> Kernel:
        workspace = self._pipeline.workspace_config(self.problem)
        return helpers.prepare_ahead(self.problem, self._tiling, self._target, workspace)

    @property
    def _lister(self) -> Kernel:
        wave_rows = self._pipeline.wave_rows(self.problem, self._tiling)
        return helpers.lister(self.problem, self._tiling, self._target, wave_rows)

    @property
    def _listing(self) -> _C.Listing | None:
        if not self.problem._listed:
            return None
        scores, function = self._tiling.queries * self._tiling.keys, self.problem._mask_function
        return _C.Listing(scores, *((function.terms, function.reads_batch, function.reads_head) if function else ()))

    @property
    def _purpose(self) -> str:
        """For the line that a long wait prints."""
        return f"{self.problem.op}, {self.problem.dtype}, head dim {self.problem.head_dim}: {self.name}"

    @property
    def _tiles(self) -> _C.Tiles:
        return _C.Tiles(
            queries=self.tile_queries,
            keys=self.tile_keys,
            packed_heads=1 if self.problem.op == "bwd" else self.packed_heads,
            head_dim=self.problem.head_dim,
            dq_columns=self._pipeline.dq_columns(self.problem),
            stages=self._tiling.stages,
            resident_blocks=self._pipeline.resident_blocks(self._tiling),
            few_queries=self._tiling.few_queries,
            persistent=self._pipeline.persistent,
            folds_statistics=self._pipeline.folds_statistics(self.problem),
            deterministic=self.problem.deterministic,
            whole=self._tiling.whole,
            bias_block=self._tiling.block_size * self.problem._blocked_bias,
            listing=self._listing,
            **self.tensor_boxes,
        )
