"""Exact attention for PyTorch, on hand-written HIP kernels that are compiled at run time."""

import importlib.util
from types import ModuleType

_HAS_TORCH = importlib.util.find_spec("torch") is not None  # `flash_ck.rtc` does without

if _HAS_TORCH:
    from flash_ck.interface.combine import flash_attn_combine
    from flash_ck.interface.functions import (
        flash_attn_func,
        flash_attn_kvpacked_func,
        flash_attn_qkvpacked_func,
        flash_attn_varlen_func,
        flash_attn_varlen_kvpacked_func,
        flash_attn_varlen_qkvpacked_func,
        flash_attn_with_kvcache,
        unified_attention,
    )
    from flash_ck.ops import block_table as _block_table  # noqa: F401 (exported programs may name its op)
    from flash_ck.ops import flops as _flops  # noqa: F401 (it registers the formulas)

__version__ = "0.1.0"

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "unified_attention",
]

_LAZY_MODULES = ("bert_padding", "integrations", "layers", "rtc")


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        raise ImportError(f"flash_ck.{name} needs PyTorch, which is not installed")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
