"""Results that repeat bit for bit: in deterministic mode, and when threads call at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import flash_ck
from tests.support import layouts
from tests.support.verify import verify

pytestmark = pytest.mark.timeout(300)  # blocks that take turns could wait for ever

GPU_REPEATS = 200


def assert_repeats(step, first, repeats):
    """The GPU is waited for only at the end, so that the runs follow one another closely."""
    changed = 0
    for _ in range(repeats):
        pairs = zip(step(), first, strict=True)
        changed += torch.stack([(a.view(torch.int16) != b.view(torch.int16)).any() for a, b in pairs])
    assert changed.tolist() == [0] * len(first)


@pytest.mark.parametrize("window_size", [(-1, -1), pytest.param((64, 0), marks=pytest.mark.core)], ids=str)
@pytest.mark.parametrize("asked_of", ["the call", "torch"])
def test_deterministic_gradients_repeat(backend, window_size, asked_of):
    length, heads, repeats = (1024, 8, GPU_REPEATS) if backend.is_gpu else (270, 2, 1)
    q, k, v = (x.requires_grad_() for x in backend.qkv(1, length, length, heads, max(heads // 4, 1)))
    dout = torch.randn_like(q)
    first = verify(backend, q, k, v, dout=dout, window_size=window_size, deterministic=True)

    def step():
        out = flash_ck.flash_attn_func(q, k, v, window_size=window_size, deterministic=asked_of == "the call")
        return out, *torch.autograd.grad(out, (q, k, v), dout)

    torch.use_deterministic_algorithms(asked_of == "torch")
    try:
        assert_repeats(step, [first[name] for name in ("out", "dq", "dk", "dv")], repeats)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
@pytest.mark.parametrize(("d", "features"), [(128, False), (192, False), (256, False), (64, True)])
def test_deterministic_varlen_repeats_with_more_tiles_than_the_gpu_holds(backend, d, features):
    lengths = [700, 0, 1, 1300, 129, 900]
    cu_seqlens = layouts.cumulative(backend.index(lengths))
    dv = 128 if d == 192 else d
    q, k, v, dout = (backend.randn(sum(lengths), *shape) for shape in ((16, d), (8, d), (8, dv), (16, dv)))
    trained = {"bias": backend.randn(max(lengths)), "learnable_sink": backend.rand(16)} if features else {}
    leaves = [x.requires_grad_() for x in (q, k, v, *trained.values())]
    arguments = (q, k, v, cu_seqlens, cu_seqlens, max(lengths), max(lengths), 0.2 * features)

    def step():
        torch.manual_seed(0)
        out = flash_ck.flash_attn_varlen_func(*arguments, causal=True, deterministic=True, **trained)
        return out, *torch.autograd.grad(out, leaves, dout)

    assert_repeats(step, step(), GPU_REPEATS)


def test_threads_may_call_at_once(backend):
    """Each shape is new, so the threads race to plan it as well as to run it."""

    def step(qkv):
        leaves = [x.detach().requires_grad_() for x in qkv]
        out = flash_ck.flash_attn_func(*leaves, causal=True, deterministic=True)
        return out, *torch.autograd.grad(out, leaves, qkv[0])

    inputs = [backend.qkv(1, 67 + n // 2, 131, 2, 1) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(step, inputs))
    torch.testing.assert_close(together, list(map(step, inputs)), rtol=0, atol=0)
