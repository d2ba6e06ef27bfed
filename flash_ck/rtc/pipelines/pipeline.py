"""What every pipeline answers for, and the part of a kernel's Config that they all have."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from flash_ck.rtc.pipelines.features import FP8, Features
from flash_ck.rtc.pipelines.tiling import JvpTables, Tables, Tier, Tiling
from flash_ck.rtc.toolchain.kernel import Kernel, instantiate
from flash_ck.rtc.toolchain.targets import Target

Box = tuple[int, int, int, int]


class Pipeline(ABC):
    name: ClassVar[str]  # of its folder; it begins the names of its solutions
    params: ClassVar[str]  # its struct in params.h
    persistent: ClassVar[bool]  # whether its grid is one round of blocks, which stay for more work
    tables: ClassVar[Mapping[str, Tables]]  # by family of targets
    fp32_tables: ClassVar[Mapping[str, Tables]] = {}
    jvp_tables: ClassVar[Mapping[str, JvpTables]] = {}

    def tiers(self, op: str, dtype: object, target: Target) -> tuple[Tier, ...]:
        if op == "jvp":
            jvp = self.jvp_tables.get(target.family)
            return () if jvp is None else jvp.fp32 if dtype == "float32" else jvp.halves
        tables = (self.fp32_tables if dtype == "float32" else self.tables).get(target.family)
        return () if tables is None else tables.backward if op == "bwd" else tables.forward

    def tilings(self, problem: Features, target: Target) -> tuple[Tiling, ...]:
        """Those for the problem's pass and head dims, best first, whether or not they can serve it."""
        tiers = self.tiers(problem.op, problem.dtype, target)
        fitting = (t for t in tiers if problem.head_dim <= t.head_dim and problem.value_dim <= t.value_dim)
        return next((t.tilings for t in fitting), ())

    def refusal(self, problem: Features, target: Target, tiling: Tiling) -> str | None:
        if reason := target.refusal(problem.dtype):
            return reason
        if tiling.fp8 not in (None, problem.dtype in FP8):
            return f"it is for {'fp8' if tiling.fp8 else '16-bit'} products"
        if tiling.shared_values and not (problem.shared_values and problem.dtype not in FP8):
            return "it is for values that are the keys' leading columns, under a 16-bit q"
        if (kib := max(tiling.shared_kib, tiling.column_major_kib * problem.column_major_values)) > target.shared_kib:
            return f"it needs {kib} KiB of shared memory, and {target.arch} has {target.shared_kib}"
        return self._own_refusal(problem, tiling)

    def kernel(self, problem: Features, target: Target, tiling: Tiling) -> Kernel:
        """Its main one."""
        backward, partial = problem.op == "bwd", problem.op == "splitkv" or problem.split_heads
        types, values = problem.score_config()
        types |= {"Element": problem.dtype, "Output": "float32" if partial else problem.output_dtype}
        types["Factor"] = "tf32" if problem.tf32 and target.vendor == "cuda" else problem.dtype
        if tiling.widens_late:
            types["Factor"] = "float16"  # one instruction widens a pair to it, and four to bf16
        values |= {
            "kHeadDim": problem.head_dim,
            "kValueDim": problem.value_dim,
            "kQueries": tiling.queries,
            "kKeys": tiling.keys,
            "kBlockSize": tiling.block_size,
            "kStages": tiling.stages,
            "kXcds": target.xcds,
        }
        if backward:
            summed = problem.bias_gradient == "summed"
            types["BiasGradient"] = problem.bias_gradient and ("float32" if summed else problem.bias_dtype)
            values |= self.workspace_config(problem) | {
                "kSumsBiasGradient": summed,
                "kDeterministic": problem.deterministic and not tiling.whole,  # which has no sum to put in order
            }
        else:
            types |= {
                "WholeOutput": problem.output_dtype,
                "CacheElement": problem.cache_dtype,
                "Sink": problem.sink_dtype,
            }
            values |= {
                "kSplit": partial,
                "kPersistent": self.persistent,
                "kMayFold": self.may_fold(problem, tiling),
                "kFewQueries": tiling.few_queries,
                "kPaged": problem.page_size > 0,
                "kPaddedPages": problem.page_size == 1,  # any call with left padding asks for this size
                "kIndexed": problem.indexed,
                "kSharedValues": problem.shared_values,
                "kScaledRows": problem.scaled_rows,
                "kDescale": problem.descale,
                "kMaxLogits": problem.max_logits,
                "kPackedHeads": tiling.packed_heads(problem),
                "kQueriesInRegisters": tiling.queries_in_registers,
            }
        if problem.op == "jvp":
            values |= {
                "kQueryTangent": problem.q_tangent,
                "kKeyTangent": problem.k_tangent,
                "kValueTangent": problem.v_tangent,
                "kBiasTangent": problem.bias_tangent,
            }
        direction = self._header(problem, tiling)
        return instantiate(
            self.name.title() + direction.title().replace("_", ""),
            f"pipelines/{self.name}/{direction}.h",
            threads=self.threads(problem, target, tiling),
            params=self.params,
            types=types,
            values=values | self._own_config(problem, tiling),
            mods=problem.mods_source,
        )

    def _header(self, problem: Features, tiling: Tiling) -> str:
        return "whole_backward" if tiling.whole else {"bwd": "backward", "jvp": "jvp"}.get(problem.op, "forward")

    def may_fold(self, problem: Features, tiling: Tiling) -> bool:
        """Whether the halves of a forward tile may lie apart."""
        return False

    def folds_statistics(self, problem: Features) -> bool:
        """Whether the backward pass's products subtract the LSE and delta."""
        return False

    def dq_columns(self, problem: Features) -> int:
        """Of the fp32 sums: whole parts, as the waves add them."""
        return -(-problem.head_dim // 32) * 32

    def workspace_config(self, problem: Features) -> dict[str, int]:
        """What all of a backward pass's kernels must agree on."""
        return {"kFoldsStatistics": self.folds_statistics(problem), "kDqColumns": self.dq_columns(problem)}

    def tensor_boxes(self, problem: Features, tiling: Tiling) -> dict[str, Box]:
        return {}

    @abstractmethod
    def threads(self, problem: Features, target: Target, tiling: Tiling) -> int: ...

    @abstractmethod
    def wave_rows(self, problem: Features, tiling: Tiling) -> int:
        """The queries, or in the backward pass the keys, whose scores a wave holds."""

    @abstractmethod
    def resident_blocks(self, tiling: Tiling) -> int:
        """About how many blocks a compute unit runs at once."""

    @abstractmethod
    def _own_refusal(self, problem: Features, tiling: Tiling) -> str | None: ...

    @abstractmethod
    def _own_config(self, problem: Features, tiling: Tiling) -> dict[str, int]: ...
