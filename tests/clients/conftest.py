import shutil
import subprocess
import sys

import pytest

from tests.clients.launch import ROOT

COMPAT, COMPAT_3 = ROOT / "compat", ROOT / "compat" / "flash-attn-3"


@pytest.fixture(scope="session")
def compat_site(tmp_path_factory):
    """A folder that holds both distributions with their metadata, as clients want them. It needs no network."""
    site = tmp_path_factory.mktemp("compat") / "site"
    for project in (COMPAT, COMPAT_3):  # each brings its own pyproject.toml
        shutil.copytree(project, site, dirs_exist_ok=True)
        command = [sys.executable, "-c", "import setuptools; setuptools.setup()", "egg_info"]
        subprocess.run(command, cwd=site, check=True)
    return site


def importable(monkeypatch, project, module):
    """For one test, so that no other library finds it later."""
    if module in sys.modules:
        pytest.skip(f"another {module} is already imported")
    monkeypatch.syspath_prepend(project)
    yield __import__(module)
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]


@pytest.fixture
def flash_attn(monkeypatch):
    yield from importable(monkeypatch, COMPAT, "flash_attn")


@pytest.fixture
def fa3(monkeypatch):
    yield from importable(monkeypatch, COMPAT_3, "flash_attn_interface")
