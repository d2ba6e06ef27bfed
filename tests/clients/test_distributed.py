"""Two gloo ranks on loopback. The checks are in two_ranks.py."""

import importlib.util

import pytest

from tests.clients.launch import launch
from tests.toolchains import missing


@pytest.mark.parametrize("checks", ["ddp dtensor all_gather", "ring"])
def test_two_ranks_agree_with_one_process(compat_site, tmp_path, checks):
    if checks == "ring" and not importlib.util.find_spec("ring_flash_attn"):
        missing("ring-flash-attn is not installed")
    launch("two_ranks", compat_site, *([rank, tmp_path / "store", *checks.split()] for rank in range(2)))
