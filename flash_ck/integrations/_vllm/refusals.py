"""The dtypes and head dims that a served layer may have."""

from collections.abc import Iterable

import torch

from flash_ck.limits import MAX_HEAD_DIM

FP8_CACHES = ("fp8", "fp8_e4m3")  # in the platform's dialect


def refusal(
    head_dims: Iterable[int], dtype: torch.dtype, kv_cache_dtype: str | None, widest: int = MAX_HEAD_DIM
) -> str | None:
    caches = ("auto", str(dtype).removeprefix("torch."), *FP8_CACHES)
    if kv_cache_dtype not in (None, *caches):
        return f"flash_ck needs a kv_cache_dtype of {', '.join(caches)} for this model, got {kv_cache_dtype}"
    # Other rows are not whole 16-byte cells, and every call would copy its tensors or read them in pieces.
    multiple = 16 if kv_cache_dtype in FP8_CACHES else 8
    for dim in head_dims:
        if dim > widest or dim % multiple:
            return f"flash_ck needs head dims that are multiples of {multiple}, up to {widest}, got {dim}"
    return None
