"""flash_ck inside other libraries. Nothing here takes effect until its `register` or `activate` is called."""

import importlib
from types import ModuleType

__all__ = ["dtensor", "flash_mla", "flex", "sdpa", "transformers"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
