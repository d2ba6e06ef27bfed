"""See `flash_ck.bert_padding`. OpenRLHF and verl also take einops' `rearrange` from here."""

from einops import rearrange as rearrange

from flash_ck.bert_padding import *  # noqa: F403
