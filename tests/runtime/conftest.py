import subprocess
from pathlib import Path

import pytest

from flash_ck.rtc import sources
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
