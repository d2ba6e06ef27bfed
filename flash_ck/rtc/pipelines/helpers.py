"""The small kernels that go with the pipelines. None of them has a tiling to choose."""

from flash_ck._C import HELPER_THREADS as THREADS
from flash_ck.rtc.pipelines.features import Features
from flash_ck.rtc.pipelines.tiling import Tiling
from flash_ck.rtc.toolchain.kernel import Kernel, instantiate


def backward_ends(problem: Features, tiling: Tiling, folds_statistics: bool) -> tuple[Kernel, Kernel]:
    """The kernels that run before and after a backward pipeline."""
    values = {
        "kHeadDim": problem.head_dim,
        "kValueDim": problem.value_dim,
        "kQueries": tiling.queries,
        "kBlockSize": tiling.block_size,
        "kFoldsStatistics": folds_statistics,
    }
    prepare, finish = (
        instantiate(name, "pipelines/backward_ends.h", threads=THREADS, types={"Element": problem.dtype}, values=values)
        for name in ("BackwardPrepare", "BackwardFinish")
    )
    return prepare, finish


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
