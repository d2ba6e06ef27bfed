import subprocess
from pathlib import Path

import pytest
import torch

import flash_ck.backends
from flash_ck import _C
from flash_ck.backends import kernels
from flash_ck.backends.kernels.devices import Driven
from flash_ck.rtc.toolchain import sources
from tests.toolchains import require_host_compiler


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty kernel cache, which does not exist yet."""
    monkeypatch.setenv("FLASH_CK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def shared_object(tmp_path_factory):
    """Builds a C++ file of this folder."""
    includes = [f"-I{sources.ROOT}", f"-I{sources.ROOT / 'kernels'}"]

    def build(name):
        output = tmp_path_factory.mktemp("library") / "library.so"
        compiler = require_host_compiler()
        source = Path(__file__).with_name(name)
        subprocess.run([compiler, "-std=c++20", "-shared", "-fPIC", *includes, source, "-o", output], check=True)
        return output

    return build


@pytest.fixture(scope="module")
def fake_cuda(shared_object):
    return str(shared_object("fake_cuda.cpp"))


class IdleGpu(Driven):
    """It has a real GPU's size, so that calls are planned as they would be there, and its kernels do nothing."""

    def __init__(self, target, driver, compiles):
        super().__init__(f"an idle GPU ({target})", target, 132, torch.device("cpu"), 0)
        self.driver, self.compiles, self.kernels = _C.CudaDriver(driver), compiles, []

    def _build(self, kernel):
        self.kernels.append(kernel)
        return super()._build(kernel) if self.compiles else None

    def _load(self, kernel, built):
        return self.driver.load(b"code", kernel.name, 0, 0)


@pytest.fixture
def idle_gpu(fake_cuda, monkeypatch):
    """Routes CPU tensors to a new `IdleGpu`."""

    def install(target="sm_90a", compiles=False):
        backend = kernels.Kernels(IdleGpu(target, fake_cuda, compiles))
        monkeypatch.setattr(flash_ck.backends, "select", lambda _: backend)
        return backend.device

    return install
