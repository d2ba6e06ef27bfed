"""The name that most clients know `flash_attn_3.flash_attn_interface` by."""

from flash_attn_3.flash_attn_interface import *  # noqa: F403
from flash_attn_3.flash_attn_interface import __all__ as __all__
