"""Which rows of a target's tile tables can serve a problem, and in what order."""

from flash_ck.rtc.problem import FP8, Problem
from flash_ck.rtc.solution import Solution
from flash_ck.rtc.targets import Target, find_target
from flash_ck.rtc.tiles import TABLES
from flash_ck.rtc.tiling import Tiling

_SWIZZLE_ROWS = 8  # a piece that the copy engine loads must be whole periods of its swizzle


def _tilings(problem: Problem, target: Target) -> list[Tiling]:
    found: list[Tiling] = []
    for tables in TABLES[target.family]:
        tiers = tables.backward if problem.op == "bwd" else tables.forward
        found += next(t.tilings for t in tiers if problem.head_dim <= t.head_dim and problem.value_dim <= t.value_dim)
    return found


def _loads_pieces(problem: Problem) -> bool:
    return min(problem.key_load_bytes, problem.value_load_bytes) < 16


def _reworks_values(problem: Problem) -> bool:
    return problem.cache_dtype in FP8 or problem.column_major_values or _loads_pieces(problem)


def _refusal(problem: Problem, target: Target, tiling: Tiling) -> str | None:
    fp8 = problem.dtype in FP8
    if reason := target.refusal(problem.dtype):
        return reason
    if tiling.fp8 not in (None, fp8):
        return f"it is for {'fp8' if tiling.fp8 else '16-bit'} products"
    if (kib := max(tiling.shared_kib, tiling.column_major_kib * problem.column_major_values)) > target.shared_kib:
        return f"it needs {kib} KiB of shared memory, and {target.arch} has {target.shared_kib}"
    if tiling.widens_late and problem.cache_dtype == problem.dtype:
        return "it is for an fp8 cache under a 16-bit q"
    if _loads_pieces(problem) and (tiling.widens_late or tiling.pipeline == "hopper"):
        return "its copies need rows of whole, aligned 16-byte cells"
    if tiling.pipeline == "portable" and tiling.stages > 2 and _reworks_values(problem):
        return "these values go through registers, which hold one tile and not several"
    if tiling.pipeline == "hopper":
        if problem.cache_dtype != problem.dtype:
            return "the copy engine cannot widen an fp8 cache"
        if problem.page_size % _SWIZZLE_ROWS:
            return f"the copy engine needs pages of a multiple of {_SWIZZLE_ROWS} tokens"
        if problem.column_major_values:
            return "only the portable pipeline reads column-major values"
    return None


def _rank(problem: Problem, tiling: Tiling) -> int:
    """0 for a tiling made for so few queries, 1 for one that suits, and 2 for the rest."""
    suits = tiling.suits
    if suits.reworked and not _reworks_values(problem):
        return 2
    if suits.rows is not None:
        return 0 if problem.seqlen_q * problem.packed_heads <= suits.rows else 2
    held = _bytes_held(problem)
    return 2 if (suits.plain and held) or (suits.light and held > 2) or problem.seqlen_q < suits.from_queries else 1


def _bytes_held(problem: Problem) -> int:
    """Roughly what the features keep in registers for each score. A load fills at least a register."""

    def loaded(dtype: object, aligned: bool) -> int:
        if dtype is None:
            return 0
        itemsize = {"float32": 4, "int32": 4, "int64": 8}.get(str(dtype), 2)
        return itemsize if aligned and problem.op != "bwd" else max(itemsize, 4)

    pairwise = loaded(problem.bias_dtype, problem.aligned_bias) + loaded(problem.mask_dtype, problem.aligned_mask)
    return pairwise + problem.dropout + bool(problem.mods) + (problem.softcap and problem.op == "bwd")


def refusals(problem: Problem, target_name: str) -> dict[str, str]:
    target = find_target(target_name)
    return {t.name: reason for t in _tilings(problem, target) if (reason := _refusal(problem, target, t))}


def solutions(problem: Problem, target_name: str) -> list[Solution]:
    target = find_target(target_name)
    tilings = [tiling for tiling in _tilings(problem, target) if not _refusal(problem, target, tiling)]
    if not tilings:
        raise ValueError("; ".join(dict.fromkeys(refusals(problem, target_name).values())))
    ranked = dict.fromkeys(sorted(tilings, key=lambda tiling: _rank(problem, tiling)))
    return [Solution(problem, target, tiling) for tiling in ranked]
