"""diffusers over compat. It is not among the test dependencies, so install it to run this."""

import importlib.util

import pytest

from tests.clients.launch import launch


@pytest.mark.skipif(not importlib.util.find_spec("diffusers"), reason="diffusers is not installed")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_its_flash_backends(compat_site, device):
    launch("diffusers_over_compat", compat_site, [device])
