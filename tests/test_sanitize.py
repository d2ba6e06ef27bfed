"""The calls that are meant for compute-sanitizer run without it."""

import sys

import pytest

from tests import sanitize


@pytest.mark.parametrize("name", sanitize.NAMES)
def test_call(backend, name, request):
    if backend.name.startswith("sim:") and not request.config.getoption("backend"):
        pytest.skip("it builds many kernels, so a simulator must be asked for with --backend")
    if name in sanitize.GARBAGE and not backend.has_kernels:
        pytest.skip("the torch backend is always behind the check")
    if name in ("fp8", "fp8 rotary") and backend.arch not in (None, "gfx942", "gfx950", "sm_89", "sm_90a"):
        pytest.skip("the target has no fp8 products")
    sanitize.run(sanitize.Calls(backend.device, backend.fp8), name)


def test_the_script(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sanitize", "varlen"])
    monkeypatch.setattr(sanitize.os, "environ", dict(sanitize.os.environ))
    monkeypatch.setattr(sanitize.torch.cuda, "is_available", lambda: False)
    sanitize.main()
    assert "finished on cpu" in capsys.readouterr().out
