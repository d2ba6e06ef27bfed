"""The interface of FlashAttention-3, served by flash_ck."""

__version__ = "3.0.0"
