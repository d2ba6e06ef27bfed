"""A user's `score_mod` and `mask_mod`: traced into a program, which is interpreted or written out as device code."""

from flash_ck.mods.bounds import mask_function
from flash_ck.mods.source import device_source

__all__ = ["device_source", "mask_function"]
