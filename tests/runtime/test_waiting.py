"""Builds in the background, and what a call says when it has to wait."""

import os
import subprocess
import sys
import time

import pytest
import torch

import flash_ck
from flash_ck.rtc.pipelines import helpers
from flash_ck.rtc.toolchain import background, build, cache, waiting
from tests.toolchains import require_compiler, require_host_compiler

pytestmark = pytest.mark.usefixtures("cache_folder")

KERNEL = helpers.combine("float16", 8)
WITHOUT_TORCH = 'import sys, time; sys.modules["torch"] = None\n'
WISHES_AND_ENDS = """
from flash_ck import rtc
from flash_ck.rtc.toolchain import background, cache
problems = [rtc.Problem(op="bwd", dtype="float16", head_dim=dim) for dim in range(8, 257, 8)]
background.wish_for("sm_90a", lambda: [problem.solutions("sm_90a")[0].kernels[1] for problem in problems])
while not any(cache.root().rglob("*lock")):
    time.sleep(0.05)
"""
HOLDS_A_LOCK = """
from flash_ck.rtc.toolchain import cache
cache.file("test", ["key"], lambda path: (print(flush=True), sys.stdin.readline(), path.write_text("built")))
"""


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.fixture
def in_the_background(monkeypatch):
    require_compiler("sm_90a")
    monkeypatch.delenv("FLASH_CK_BACKGROUND_BUILDS")


def test_a_wish_fills_the_cache_unless_that_is_turned_off(in_the_background, monkeypatch):
    unwanted = helpers.combine("float16", 16)
    with monkeypatch.context() as patch:
        patch.setenv("FLASH_CK_BACKGROUND_BUILDS", "0")
        background.wish_for("sm_90a", lambda: [unwanted])
    background.wish_for("sm_90a", lambda: [KERNEL])
    assert eventually(lambda: build.is_cached(KERNEL.source, "sm_90a"))
    assert not build.is_cached(unwanted.source, "sm_90a")


def test_a_later_wish_goes_before_the_rest_of_an_earlier_one(in_the_background, monkeypatch):
    monkeypatch.setattr(background, "_MAX_THREADS", 1)
    first, *rest = (helpers.combine("bfloat16", dim) for dim in (8, 16, 24))

    def earlier():
        background.wish_for("sm_90a", lambda: [KERNEL])
        return [first, *rest]

    background.wish_for("sm_90a", earlier)
    assert eventually(lambda: build.is_cached(rest[0].source, "sm_90a"))
    assert build.is_cached(KERNEL.source, "sm_90a")
    assert eventually(lambda: build.is_cached(rest[1].source, "sm_90a"))


def test_builds_end_with_the_program(in_the_background, cache_folder):
    ended = subprocess.run([sys.executable, "-c", WITHOUT_TORCH + WISHES_AND_ENDS], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    locks = list(cache_folder.rglob("*lock"))
    assert 0 < len(locks) < 32
    (worker,) = {lock.read_text().strip() for lock in locks} - {""} or {"none"}
    assert eventually(lambda: not os.path.exists(f"/proc/{worker}/exe"), seconds=5)


def test_the_simulator_builds_nothing_ahead(monkeypatch):
    require_host_compiler()
    monkeypatch.undo()  # back to the suite's cache
    monkeypatch.setenv("FLASH_CK_CPU_BACKEND", "sim:gfx942")
    monkeypatch.delattr(background, "wish_for")
    q = torch.ones(1, 3, 1, 64, dtype=torch.bfloat16)
    assert torch.equal(flash_ck.flash_attn_func(q, q, q, softcap=3.0, causal=True), q)


@pytest.mark.parametrize(("seconds", "quiet", "lines"), [(0, "", 0), (1.5, "", 1), (1.5, "1", 0)])
def test_a_long_wait_is_announced_once(monkeypatch, capsys, seconds, quiet, lines):
    monkeypatch.setenv("FLASH_CK_QUIET", quiet)
    waiting.build_all([KERNEL] * 3, lambda kernel: time.sleep(seconds), "gfx942", "a merge")
    assert capsys.readouterr().err.count("flash_ck: compiling a kernel for gfx942 (a merge).") == lines


def test_the_notice_names_the_process_that_holds_the_lock(monkeypatch, capsys):
    command = [sys.executable, "-c", WITHOUT_TORCH + HOLDS_A_LOCK]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        announce = waiting._announce
        monkeypatch.setattr(waiting, "_announce", lambda purpose: (announce(purpose), holder.stdin.close()))
        (entry,) = waiting.build_all([KERNEL], lambda kernel: cache.file("test", ["key"], None), "gfx942", "a merge")
    assert entry.read_text() == "built" and f"waiting for process {holder.pid}," in capsys.readouterr().err
