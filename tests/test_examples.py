"""The examples, run as scripts at a small size."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(backend, monkeypatch, capsys):
    def run_example(name, *arguments):
        dtype = ["--dtype=bfloat16"] if backend.has_kernels else []
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, f"--device={backend.device}", *dtype, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert backend.calls
        return capsys.readouterr().out

    return run_example


def test_training_follows_sdpa(run):
    printed = run("train_gpt.py", "--steps=12", "--batch=2", "--context=64", "--layers=1", "--heads=2", "--head-dim=64")
    ours, theirs = zip(*(map(float, row) for row in re.findall(r"^ +\d+ +(\S+) +(\S+)$", printed, re.M)), strict=True)
    assert len(ours) == 12 and ours[-1] < ours[0] - 1
    assert ours == pytest.approx(theirs, rel=0.01)
    assert re.search(r"flash_ck: [\d,]+ tokens/s\nSDPA: [\d,]+ tokens/s", printed)


def test_paged_generation_matches_the_uncached_model(run):
    printed = run("generate_paged.py", "--new-tokens=3")
    assert "decode, prefill" in printed and "the paged logits match" in printed


def test_meanflow_learns_from_the_tangent(run, backend):
    steps = 3 if backend.name.startswith("sim:") else 150
    printed = run("train_meanflow.py", f"--steps={steps}", "--batch=8", "--points=16")
    before, after = map(float, re.findall(r"a radius of ([\d.]+)", printed))
    assert abs(after - 2) < abs(before - 2) / 2 or steps == 3
