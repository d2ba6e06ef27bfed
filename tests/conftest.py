"""One suite for every backend: a test that takes the `backend` fixture runs once on each backend that is chosen."""

import math
import os

import pytest
import torch

from tests.support import backends


def pytest_addoption(parser):
    parser.addoption("--backend", help=f"run every test on these, comma-separated: {', '.join(backends.NAMES)}")
    parser.addoption("--cases", type=int, default=0, help="how many drawn cases the long mode runs on each backend")
    parser.addoption("--cases-seed", type=int, default=0, help="each seed draws other cases")
    parser.addoption("--cases-seconds", type=float, default=math.inf, help="no case starts after this long")


def pytest_terminal_summary(terminalreporter):
    reports = [r for group in terminalreporter.stats.values() for r in group if getattr(r, "when", None) == "call"]
    shards = {r.nodeid: counts for r in reports for name, counts in r.user_properties if name == "cases"}
    if not shards:
        return
    for shard, (ran, failed, asked) in sorted(shards.items()):
        if failed or ran < asked:
            terminalreporter.write_line(f"{shard}: {ran} of {asked} cases ran, and {failed} failed")
    ran, failed, asked = map(sum, zip(*shards.values(), strict=True))
    terminalreporter.write_line(f"{ran} of {asked} drawn cases ran in {len(shards)} shards, and {failed} failed")


def pytest_configure(config):
    config.addinivalue_line("markers", "core: by default, runs on every simulated target and not only on gfx942")
    config.addinivalue_line("markers", "cdna: by default, runs on the simulated CDNA pipeline too, at any length")
    config.addinivalue_line("markers", "gpu(gib=0): needs a GPU, and that much of its memory")
    # Only loadgroup scheduling keeps the tests that need many GiB apart.
    if getattr(config.option, "dist", None) == "load":
        config.option.dist = "loadgroup"
    if hasattr(config, "workerinput"):
        config.option.loadgroup = True
    os.environ["FLASH_CK_BACKGROUND_BUILDS"] = "0"  # the workers leave no core spare
    torch.set_num_threads(1)  # the tensors are small, and idle threads spin on cores that compilers need


def chosen_backends(config):
    """The backends that run every test, and for each of the others, the marker of the tests that it runs."""
    if option := config.getoption("backend"):
        names = option.split(",")
        known = (*backends.NAMES, "hip" + backends.ON_CDNA, "gpu" + backends.ON_CDNA, "gpu" + backends.TALL)
        if unknown := [name for name in names if name not in known and not name.startswith("sim:")]:
            raise pytest.UsageError(f"--backend takes {', '.join(backends.NAMES)}; got {', '.join(unknown)}")
        return names, {}
    if torch.cuda.is_available():
        return ["gpu", "gpu" + backends.TALL, "gpu:portable"], {}
    first, *others = backends.SIMULATED
    return ["torch", first], dict.fromkeys(others, "core") | {first + backends.ON_CDNA: "cdna"}


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        everything, markers = chosen_backends(metafunc.config)
        metafunc.parametrize("backend", [*everything, *markers], indirect=True)


def backend_name(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def pytest_itemcollected(item):
    if gpu := item.get_closest_marker("gpu"):
        if gpu.kwargs.get("gib"):
            item.add_marker(pytest.mark.xdist_group("much_memory"))
        if not (name.startswith("gpu") if (name := backend_name(item)) else torch.cuda.is_available()):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_modifyitems(config, items):
    _, markers = chosen_backends(config)
    items[:] = [
        item for item in items if not (mark := markers.get(backend_name(item))) or item.get_closest_marker(mark)
    ]


@pytest.fixture(autouse=True)
def same_start(monkeypatch):
    torch.manual_seed(0)
    for variable in ("FLASH_CK_CPU_BACKEND", "FLASH_CK_PIPELINE", "FLASH_CK_CHECK"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def backend(request, monkeypatch, same_start):
    """Routes calls to one backend, and fills whatever it is given to write, or allocates, with NaN."""
    chosen = backends.BackendUnderTest(request.param).install(monkeypatch)
    gpu = request.node.get_closest_marker("gpu")
    gib = gpu.kwargs.get("gib", 0) if gpu else 0
    if gib and torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")
    with chosen.preference():
        yield chosen
    chosen.calls.clear()
    if chosen.is_gpu:
        torch.cuda.synchronize()  # a fault belongs to the test that caused it
        torch.cuda.empty_cache()


@pytest.fixture
def use_backend(monkeypatch, same_start):
    """Routes the test's calls to a backend that it names itself."""
    return lambda name: backends.BackendUnderTest(name).install(monkeypatch)
