"""Whether strided tensors share memory. Views of one buffer often interleave and share none, so the answer is exact."""

import functools
import itertools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from flash_ck.call import Attention

_MAX_TRIALS = 10_000  # layouts that PyTorch makes take a few; one that is more tangled than this counts as overlapping

_Layout = tuple[torch.Size, tuple[int, ...], int]  # sizes, strides and the bytes of an element


def share(a: Tensor, b: Tensor) -> bool:
    if not (torch._C._is_alias_of(a, b) and a.numel() and b.numel()):  # type: ignore[attr-defined]
        return False
    return _meet((a.shape, a.stride(), a.itemsize), (b.shape, b.stride(), b.itemsize), b.data_ptr() - a.data_ptr())


def is_leading_columns(part: Tensor, whole: Tensor) -> bool:
    """The two have one shape, but for their last axes."""
    if part.data_ptr() != whole.data_ptr() or part.shape[-1] > whole.shape[-1]:
        return False
    return all(size <= 1 or a == b for size, a, b in zip(part.shape, part.stride(), whole.stride(), strict=True))


def check_not_expanded(name: str, written: Tensor) -> None:
    strides = written.stride()
    if 0 in strides and written.numel() and any(n > 1 and not by for n, by in zip(written.shape, strides, strict=True)):
        raise ValueError(f"{name} must not share memory with itself, as an expanded tensor does: it is written to")


def check_written(name: str, written: Tensor, call: Attention) -> None:
    check_not_expanded(name, written)
    for other, read in (*zip(call._fields, call, strict=True), *(("a captured tensor", x) for x in call.captured)):
        if isinstance(read, Tensor) and share(written, read):
            raise ValueError(f"{name} must not share memory with {other}")


def check_apart(written: Mapping[str, Tensor]) -> None:
    for name, tensor in written.items():
        check_not_expanded(name, tensor)
    for first, second in itertools.combinations(written, 2):
        if share(written[first], written[second]):
            raise ValueError(f"{first} must not share memory with {second}")


@functools.lru_cache(maxsize=256)
def _meet(a: _Layout, b: _Layout, distance: int) -> bool:
    """Whether a byte of `a` is one of `b`, which starts `distance` bytes after it.

    Counting b's bytes back from its last, that is whether some steps along the axes of both add up to one number.
    """
    steps: dict[int, int] = {}  # by stride in bytes, how many may be taken
    for sizes, strides, itemsize in (a, b):
        for size, stride in ((itemsize, 1), *((n, by * itemsize) for n, by in zip(sizes, strides, strict=True))):
            if size > 1 and stride:
                steps[stride] = steps.get(stride, 0) + size - 1
    sizes, strides, itemsize = b
    last = itemsize * (1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))) - 1
    axes, trials = sorted(steps.items(), reverse=True), itertools.count()

    def reaches(goal: int, axis: int) -> bool:
        if axis == len(axes):
            return goal == 0
        (stride, most), rest = axes[axis], sum(math.prod(later) for later in axes[axis + 1 :])
        counts = range(max(-((rest - goal) // stride), 0), min(goal // stride, most) + 1)
        return any(next(trials) > _MAX_TRIALS or reaches(goal - count * stride, axis + 1) for count in counts)

    return reaches(distance + last, 0)
