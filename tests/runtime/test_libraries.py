import ctypes
import shutil

import pytest

from flash_ck import _C
from flash_ck.rtc.toolchain import libraries


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Creates a file under a folder that stands for site-packages."""
    monkeypatch.setattr(libraries, "_package_folders", lambda name: [tmp_path / name])
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))

    def create(name):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return path

    return create


@pytest.mark.parametrize(
    "name",
    [
        "torch/lib/libvendor.so",
        "torch/lib/libvendor-0123abcd.so.12",
        "_rocm_sdk_core/lib/libvendor.so.7",
        "nvidia/cu13/lib/libvendor.so.13",
        "nvidia/cuda_nvrtc/lib/libvendor.so.12",
    ],
)
def test_a_wheel_s_copy_comes_before_the_system_s(install, name):
    system = install("rocm/lib/libvendor.so.6.3.42134")
    for lookalike in ("libvendor-builtins.so.13.0", "libvendor.alt.so.13", "libvendor_static.a"):
        install(f"torch/lib/{lookalike}")
    assert libraries.find("vendor") == system
    expected = install(name)
    assert libraries.find("vendor") == expected


def test_a_loaded_copy_comes_first(install, shared_object):
    install("torch/lib/libloadedvendor.so")
    elsewhere = install("some folder/libloadedvendor.so.6")
    shutil.copy(shared_object("echo_kernel.cpp"), elsewhere)
    ctypes.CDLL(str(elsewhere))
    assert libraries.find("loadedvendor") == elsewhere.resolve()


@pytest.mark.parametrize(
    "vendor, kind, remedy", [("cuda", "CudaDriver", "nvidia-smi"), ("hip", "HipDriver", "ROCM_PATH")]
)
def test_a_missing_driver_is_explained(vendor, kind, remedy, monkeypatch, tmp_path):
    open_driver = getattr(_C, kind)
    monkeypatch.setattr(_C, kind, lambda path: open_driver(str(tmp_path / "absent.so")))
    monkeypatch.setattr(libraries, f"_{vendor}_driver", getattr(libraries, f"_{vendor}_driver").__wrapped__)
    with pytest.raises(RuntimeError, match=rf"absent\.so.*{remedy}"):
        libraries.driver(vendor)
