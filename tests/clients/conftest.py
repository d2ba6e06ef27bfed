import shutil
import subprocess
import sys

import pytest

from tests.clients.launch import ROOT


@pytest.fixture(scope="session")
def compat_site(tmp_path_factory):
    """A folder that holds compat with its metadata, as clients want it. Building it needs no network."""
    site = tmp_path_factory.mktemp("compat") / "site"
    shutil.copytree(ROOT / "compat", site)
    subprocess.run([sys.executable, "-c", "import setuptools; setuptools.setup()", "egg_info"], cwd=site, check=True)
    return site


@pytest.fixture
def flash_attn(monkeypatch):
    """compat, importable for one test, so that no other library finds it later."""
    if "flash_attn" in sys.modules:
        pytest.skip("another flash_attn is already imported")
    monkeypatch.syspath_prepend(ROOT / "compat")
    yield __import__("flash_attn")
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]
