"""Masks that hide whole tiles, beside FlexAttention."""

from benchmarks.suites.parts import Case, Comparison, Suite
from benchmarks.workloads import Workload


def _masked(mask: str, length: int, dim: int, batch: int = 1, as_tensor: bool = False) -> Workload:
    return Workload(batch, length, length, 16, 16, dim, dim, mask=mask, mask_as_tensor=as_tensor)


_ALL = ("mask_mod", "block_mask", "flex", "fa4_sparse")
_HIDING = "documents|neighbourhood|prefix|tensor"

MASKS = Suite(
    cases=[
        Case("documents", _masked("documents", 16384, 128), [*_ALL, "160k"]),
        Case("neighbourhood", _masked("neighbourhood", 16384, 64), [*_ALL, "160k"]),
        Case("prefix", _masked("prefix", 8192, 128), _ALL),
        Case("causal-tensor", _masked("causal", 4096, 128, batch=2, as_tensor=True), _ALL),
        Case("video", _masked("video", 32768, 128), _ALL[1:]),
        Case("learned-table", Workload(2, 4096, 4096, 16, 16, 64, 64, table=True), ["mask_mod", "flex"]),
        Case("hides-nothing", _masked("everything", 4096, 128, batch=4), ["mask_mod", "unmasked"]),
    ],
    comparisons=[
        Comparison("unprepared", _HIDING, "mask_mod", ["flex"]),
        Comparison("unprepared, worst", _HIDING, "mask_mod", ["flex"], worst=True),
        Comparison("given a BlockMask", "", "block_mask", ["flex"]),
        Comparison("given a BlockMask, over FA4", "", "block_mask", ["fa4_sparse"]),
        Comparison("learned table", "table", "mask_mod", ["flex"]),
        Comparison("10x the length, time", "", "160k", ["mask_mod"], metric="time", worst=True),
        Comparison("10x the length, memory", "", "160k", ["mask_mod"], metric="memory", worst=True),
        Comparison("hides nothing", "nothing", "mask_mod", ["unmasked"], metric="time"),
    ],
)
