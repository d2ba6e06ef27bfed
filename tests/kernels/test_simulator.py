"""The simulator finds the faults that it is trusted to find, and the kernels have none of them."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flash_ck.backends import kernels
from flash_ck.rtc.toolchain import simulator, sources
from flash_ck.rtc.toolchain.targets import find_target
from tests.kernels.sample import spread
from tests.support.verify import same_bits, verify
from tests.toolchains import missing, require_program

FORWARD, BACKWARD, BACKWARD_TILES = "portable/forward.h", "portable/backward.h", "backward_tiles.h"
FAULTS = {
    "no barrier after a tile is read": ("gfx942", FORWARD, "if constexpr (kStages == 1) block_sync();"),
    "no wait for a load into LDS": ("gfx950", FORWARD, "async_wait<kAhead - 1>()", "void()"),
    "no barrier before dS is read": ("gfx1100", BACKWARD, "block_sync();", "", "if constexpr (kSlices > 1) {"),
    "no wait for cp.async": ("sm_80", BACKWARD_TILES, "if constexpr (Config::kAsync) async_wait<0>();"),
    "no wait for the next stage": ("gfx950", "cdna/forward.h", "async_wait<0>()", "", "void fetch() {"),
    "no barrier before the next queries are read": ("gfx942", "cdna/backward.h", "block_sync();"),
}


def attend(backend, **options):
    torch.manual_seed(0)
    return verify(backend, *backend.qkv(1, 140, 200, 1), num_splits=1, **options)


@pytest.fixture
def plant(monkeypatch, request, tmp_path):
    """Replaces a statement's last occurrence, in a copy of the kernels."""

    def plant(header, statement, instead="", before="}  // namespace"):
        path = shutil.copytree(sources.ROOT / "kernels", tmp_path / "kernels") / "pipelines" / header
        text = path.read_text()
        at = text.rindex(statement, 0, text.rindex(before))
        path.write_text(text[:at] + instead + text[at + len(statement) :])
        monkeypatch.setattr(sources, "ROOT", tmp_path)
        kernels.for_host.cache_clear()  # a backend keeps the kernels that it has loaded
        request.addfinalizer(kernels.for_host.cache_clear)

    return plant


@pytest.mark.parametrize("fault", list(FAULTS)[:2] + spread(list(FAULTS)[2:], default=0, ci=4))
def test_a_planted_fault_gives_wrong_results(use_backend, monkeypatch, plant, fault):
    target, header, *change = FAULTS[fault]
    forward = header.endswith("forward.h")
    options = {"train": ()} if forward else {}
    backend = use_backend(f"sim:{target}")
    if not header.startswith("cdna"):
        monkeypatch.setenv("FLASH_CK_PIPELINE", "portable")
    attend(backend, **options)

    plant(header, *change)
    with pytest.raises(AssertionError, match="out" if forward else "d[qkv]"):
        attend(backend, **options)


# The header, the text that its fence is the last one before, and the queries and live keys of a call that needs it.
FENCES = {
    "a write, then TMA's store": ("forward.h", "output_tile().store(", 140, 128),
    "a write, then wgmma": ("forward.h", "named_sync(kGroupBarriers", 140, 90),
    "a read, then TMA's load": ("forward.h", "return queries;", 3, 128),
    "dS, then wgmma": ("backward.h", "ds_channel.publish(", 140, 140),
}


@pytest.mark.parametrize("fault", spread(FENCES, default=2, ci=4))
def test_a_missing_proxy_fence_is_found(use_backend, plant, fault):
    header, landmark, queries, keys = FENCES[fault]
    backend = use_backend("sim:sm_90a")
    q, k, v = backend.qkv(4, queries, max(keys, 128), 1, d=128)
    options = {"seqused_k": backend.index([keys] * 4), "num_splits": 1, "train": "q" * (header == "backward.h")}
    plant(f"hopper/{header}", "proxy_fence();", before=landmark)
    with pytest.raises(RuntimeError, match="no proxy fence"):
        verify(backend, q, k, v, **options)


def test_a_deterministic_pass_without_tickets_would_hang(use_backend, plant):
    backend = use_backend("sim:gfx942")
    plant(BACKWARD_TILES, "take_ticket(params)", "block_index()")
    with pytest.raises(RuntimeError, match="deadlock"):
        verify(backend, *backend.qkv(1, 20, 700, 1), deterministic=True)


@pytest.mark.parametrize("target", spread(["gfx942", "sm_90a", "gfx950", "gfx1100"], default=1, ci=4))
def test_the_order_of_the_waves_and_blocks_changes_nothing(use_backend, monkeypatch, target):
    backend, results = use_backend(f"sim:{target}"), []
    for seed in range(4):
        monkeypatch.setenv("FLASH_CK_SIM_SEED", str(seed))
        results.append(attend(backend, causal=True, deterministic=True))
    assert all(same_bits(result[name], results[0][name]) for result in results[1:] for name in result)


SANITIZED = """
import sys
import torch
import flash_ck

q, k, v = (torch.randn(1, s, 1, 40, dtype=torch.bfloat16) for s in (70, 45, 45))
if sys.argv[1] == "overrun":
    k.untyped_storage().resize_(k.nbytes - 256)
out = flash_ck.flash_attn_func(q.requires_grad_(), k, v, causal=True)
if sys.argv[1] == "backward":
    assert torch.autograd.grad(out, q, out)[0].isfinite().all()
"""


def run_sanitized(target, mode):
    """The sanitizer's runtime has to be loaded before Python's."""
    compiler = require_program("g++")
    libraries = [
        subprocess.run(
            [compiler, f"-print-file-name={name}"], capture_output=True, text=True, check=True
        ).stdout.strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not all(Path(library).is_absolute() for library in libraries):
        missing("g++ has no libasan")
    environment = {
        "CXX": compiler,
        "FLASH_CK_CPU_BACKEND": f"sim:{target}",
        "FLASH_CK_SIM_FLAGS": "-fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    command = [sys.executable, "-c", SANITIZED, mode]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("target", "mode"), spread([("gfx942", "forward"), ("gfx1100", "backward")], default=1, ci=2))
def test_ragged_tiles_pass_the_sanitizers(target, mode):
    result = run_sanitized(target, mode)
    assert result.returncode == 0, result.stderr


def test_the_sanitizers_see_the_kernels():
    assert "heap-buffer-overflow" in run_sanitized("gfx942", "overrun").stderr


OPTIMIZED = """
extern "C" __attribute__((visibility("default"))) int optimized() {
#ifdef __OPTIMIZE__
  return 1;
#endif
  return 0;
}
"""


@pytest.mark.parametrize(("flags", "optimized"), [("", 1), ("-g -O0", 0)])
def test_the_users_flags_override_ours(monkeypatch, flags, optimized):
    simulator.runtime()  # later tests share it, so it is built without these flags
    monkeypatch.setenv("FLASH_CK_SIM_FLAGS", flags)
    assert ctypes.CDLL(simulator.build_kernel(OPTIMIZED, find_target("gfx942"))).optimized() == optimized
