"""The small kernels that go with the pipelines. None of them has a tiling to choose."""

from flash_ck.rtc.kernel import Kernel, instantiate
from flash_ck.rtc.problem import Problem
from flash_ck.rtc.tiling import Tiling

THREADS = 256
COMBINE_LANE_SPLITS = 8  # how many splits one thread of the combine kernel takes
COMBINE_CELL = 4  # and how many columns


def folds_statistics(problem: Problem, tiling: Tiling) -> bool:
    """Whether the backward pass's products subtract the LSE and delta. That takes eight registers, which beside a bias
    or mask wide heads do not have: spilling cost them a fifth of their speed."""
    crowded = (problem.bias_dtype or problem.mask_dtype) and max(problem.head_dim, problem.value_dim) > 128
    return tiling.pipeline == "hopper" and not crowded


def backward_ends(problem: Problem, tiling: Tiling) -> tuple[Kernel, Kernel]:
    """The kernels that run before and after a backward pipeline."""
    values = {
        "kHeadDim": problem.head_dim,
        "kValueDim": problem.value_dim,
        "kQueries": tiling.queries,
        "kBlockSize": tiling.block_size,
        "kFoldsStatistics": folds_statistics(problem, tiling),
    }
    prepare, finish = (
        instantiate(name, "pipelines/backward_ends.h", threads=THREADS, types={"Element": problem.dtype}, values=values)
        for name in ("BackwardPrepare", "BackwardFinish")
    )
    return prepare, finish


def combine_split_lanes(splits: int) -> int:
    return 1 << (-(-splits // COMBINE_LANE_SPLITS) - 1).bit_length()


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
) -> Kernel:
    return instantiate(
        "Append",
        "pipelines/append.h",
        threads=THREADS,
        params="AppendParams",
        types={"Element": dtype, "CacheElement": cache_dtype, "Angle": angle_dtype},
        values={
            "kHeadDim": head_dim,
            "kValueDim": value_dim,
            "kRotaryDim": rotary_dim,
            "kInterleaved": interleaved and rotary_dim > 0,
        },
    )


def random_bytes() -> Kernel:
    return instantiate("RandomBytes", "pipelines/random_bytes.h", threads=64, types={}, values={})
