"""The small kernels that go with the pipelines. None of them has a tiling to choose."""

from flash_ck._C import HELPER_THREADS as THREADS
from flash_ck._C import PREPARING_WAVES
from flash_ck.rtc.pipelines.features import Features
from flash_ck.rtc.pipelines.tiling import Tiling
from flash_ck.rtc.toolchain.kernel import Kernel, instantiate
from flash_ck.rtc.toolchain.targets import Target

_NO_FUNCTION = "using Mods = NoMods;\nusing MaskBounds = NoBounds;"


def backward_ends(problem: Features, tiling: Tiling, workspace: dict[str, int]) -> tuple[Kernel, Kernel]:
    """The kernels that run before and after a backward pipeline."""
    values = _ends_config(problem, tiling, workspace)
    prepare, finish = (
        instantiate(name, "pipelines/backward_ends.h", threads=THREADS, types={"Element": problem.dtype}, values=values)
        for name in ("BackwardPrepare", "BackwardFinish")
    )
    return prepare, finish


def prepare_ahead(problem: Features, tiling: Tiling, target: Target, workspace: dict[str, int]) -> Kernel:
    return instantiate(
        "PrepareAhead",
        "pipelines/hopper/prepare_ahead.h",
        threads=PREPARING_WAVES * target.wave_size,
        types={"Element": problem.dtype},
        values=_ends_config(problem, tiling, workspace),
    )


def _ends_config(problem: Features, tiling: Tiling, workspace: dict[str, int]) -> dict[str, int]:
    return {
        "kHeadDim": problem.head_dim,
        "kValueDim": problem.value_dim,
        "kQueries": tiling.queries,
        "kBlockSize": tiling.block_size,
        **workspace,
    }


def lister(problem: Features, tiling: Tiling, target: Target, wave_rows: int) -> Kernel:
    """The kernel that makes a mask's lists for this tiling."""
    backward, function = problem.op == "bwd", problem._mask_function
    threads = (tiling.keys if backward else tiling.queries) // wave_rows * target.wave_size
    return instantiate(
        "Lister",
        "pipelines/lister.h",
        threads=threads,
        types={"Mask": problem.mask_dtype},
        values={
            "kBackward": backward,
            "kQueries": tiling.queries,
            "kKeys": tiling.keys,
            "kPackedHeads": 1 if backward else tiling.packed_heads(problem),
            "kBlockSize": tiling.block_size,
            "kWaveRows": wave_rows,
            "kPaged": problem.page_size > 0,
            "kAlignedMask": problem.aligned_mask,
            # It waits for memory, so it wants many waves: this leaves 80 registers on NVIDIA, and 128 on CDNA.
            "kOccupancy": -(-768 // threads) if target.vendor == "cuda" else 4,
        },
        mods=f"{problem.mods_source}\n{function.bounds}" if function else _NO_FUNCTION,
    )


def combine(dtype: object, value_dim: int) -> Kernel:
    return instantiate(
        "Combine",
        "pipelines/combine.h",
        threads=THREADS,
        params="CombineParams",
        types={"Output": dtype},
        values={"kValueDim": value_dim},
    )


def append(
    *,
    dtype: object,
    cache_dtype: object,
    head_dim: int,
    value_dim: int,
    angle_dtype: object,
    rotary_dim: int,
    interleaved: bool,
    slot_dtype: object = None,
    query_dtype: object = None,
) -> Kernel:
    """With a `value_dim` of 0, it stores keys alone. `dtype` is that of the new keys, and by default the queries'."""
    return instantiate(
        "Append",
        "pipelines/append.h",
        threads=THREADS,
        params="AppendParams",
        types={
            "Element": dtype,
            "QueryElement": query_dtype or dtype,
            "CacheElement": cache_dtype,
            "Angle": angle_dtype,
            "Slot": slot_dtype,
        },
        values={
            "kHeadDim": head_dim,
            "kValueDim": value_dim,
            "kRotaryDim": rotary_dim,
            "kInterleaved": interleaved and rotary_dim > 0,
        },
    )


def random_bytes() -> Kernel:
    return instantiate("RandomBytes", "pipelines/random_bytes.h", threads=64, types={}, values={})


def fill_scores(dtype: object) -> Kernel:
    header = "pipelines/fill_scores.h"
    return instantiate(
        "FillScores", header, threads=THREADS, params="FillScoresParams", types={"Output": dtype}, values={}
    )


def sum_scores(dtype: object) -> Kernel:
    header = "pipelines/fill_scores.h"
    return instantiate(
        "SumScores", header, threads=THREADS, params="SumScoresParams", types={"Element": dtype}, values={}
    )


def order_offsets() -> Kernel:
    header = "pipelines/order_offsets.h"
    return instantiate("OrderOffsets", header, threads=THREADS, params="OrderOffsetsParams", types={}, values={})


def refine_delta() -> Kernel:
    header = "pipelines/refine_delta.h"
    return instantiate("RefineDelta", header, threads=THREADS, params="RefineDeltaParams", types={}, values={})


def block_scores(dtype: object, block_size: int) -> Kernel:
    return instantiate(
        "BlockScores",
        "pipelines/block_scores.h",
        threads=THREADS,
        params="BlockScoresParams",
        types={"Element": dtype},
        values={"kBlockSize": block_size},
    )


def sink_gradient(dtype: object) -> Kernel:
    header = "pipelines/sink_gradient.h"
    return instantiate(
        "SinkGradient", header, threads=THREADS, params="SinkGradientParams", types={"Sink": dtype}, values={}
    )


def block_table() -> Kernel:
    header = "pipelines/block_table.h"
    return instantiate("BlockTable", header, threads=64, params="BlockTableParams", types={}, values={})
