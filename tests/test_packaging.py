"""What a user installs works outside the checkout. Nothing is downloaded: the tools and torch are those at hand."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

from tests.toolchains import missing, require_program

ROOT = Path(__file__).parents[1]

TRAINING_STEP = """
import importlib.metadata, os, pathlib, torch, flash_attn, flash_ck

for package in (flash_ck, flash_attn):
    folder = pathlib.Path(package.__file__).parent
    assert folder.parent == pathlib.Path(os.environ["PYTHONPATH"]) and (folder / "py.typed").exists(), folder
    assert importlib.metadata.version(package.__name__) == package.__version__
assert (folder.parent / "flash_ck" / "_C.pyi").exists()

qkv, gradients = torch.randn(1, 40, 3, 2, 64, dtype=torch.bfloat16, requires_grad=True), []
for backend in ("torch", "sim:gfx942"):
    os.environ["FLASH_CK_CPU_BACKEND"] = backend
    gradients += torch.autograd.grad(flash_attn.flash_attn_qkvpacked_func(qkv, causal=True).square().sum(), qkv)
assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[0].norm()
"""


def run(*command, cwd, **variables):
    environment = {**os.environ, "CXXFLAGS": "-O0", "PYTHONPATH": "", **variables}  # it builds in half the time
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A git repository of the checkout's files, so that no build leaves anything in the checkout itself."""
    require_program("git")
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    versions = {found.name: found.version for found in importlib.metadata.distributions()}
    if not {"ninja", "pip", "pybind11"} <= set(versions) or Version(versions.get("setuptools", "0")) < Version("70.1"):
        missing("building a wheel offline needs ninja, pip, pybind11 and setuptools 70.1 or later")
    copy = tmp_path / "source"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for command in ("init", "add --all", "-c user.name=test -c user.email=test@localhost commit -m test"):
        run("git", *command.split(), cwd=copy)
    return copy


def test_a_wheel_built_from_the_sdist_and_compat_from_a_git_url(source, tmp_path):
    offline, site = ("--no-build-isolation", "--no-deps", "--no-index"), tmp_path / "site"
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=source)
    run(sys.executable, "-m", "pip", "wheel", *offline, "--no-cache-dir", *source.glob("dist/*.tar.gz"), cwd=tmp_path)
    packages = (*tmp_path.glob("flash_ck-*.whl"), f"git+file://{source}#subdirectory=compat")
    run(sys.executable, "-m", "pip", "install", *offline, "--no-cache-dir", "--target", site, *packages, cwd=tmp_path)
    shutil.rmtree(source)
    run(sys.executable, "-c", TRAINING_STEP, cwd=tmp_path, PYTHONPATH=str(site))
