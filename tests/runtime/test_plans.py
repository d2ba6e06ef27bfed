"""What the planners decide for a GPU of an H100's size. The results would be right whatever they decided."""

import ctypes
import struct

import pytest
import torch

import flash_ck
from flash_ck.rtc.pipelines import helpers

ATTENTION = helpers.random_bytes()  # it takes the parameters that every attention kernel begins with


@pytest.fixture
def launches(idle_gpu, fake_cuda, monkeypatch):
    """The bytes of each launch's parameters."""
    monkeypatch.setattr("flash_ck.backends.kernels.devices.Device.bytes_per_clock", 1693)
    idle_gpu()
    seen = []
    hook = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        lambda at: seen.append(ctypes.string_at(at, ATTENTION.parameter_bytes))
    )
    slot = ctypes.c_void_p.in_dll(ctypes.CDLL(fake_cuda), "on_launch")
    slot.value = ctypes.cast(hook, ctypes.c_void_p).value
    yield seen
    slot.value = None


def field(launch, name):
    parameter = ATTENTION.parameters[name]
    return struct.unpack_from(parameter.format, launch, parameter.offset)[0]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def decode(batch, queries, keys, heads, d, dtype=torch.bfloat16):
    cache = empty(1, keys, 8, d, dtype=dtype).expand(batch, -1, -1, -1)
    lengths = torch.full((batch,), keys, dtype=torch.int32)
    flash_ck.flash_attn_with_kvcache(empty(batch, queries, heads, d), cache, cache, cache_seqlens=lengths)


def test_the_more_blocks_decode_the_more_stages_are_idle(launches):
    for batch in (9, 256):
        decode(batch, 1, 256, 32, 128)
    few, many = (field(launch, "idle_stages") for launch in launches)
    assert few < many


@pytest.mark.parametrize(("batch", "splits", "idle"), [(16, 6, 0), (64, 2, 1), (80, 1, 0), (128, 1, 1)])
def test_an_fp8_cache_idles_a_stage_past_three_quarters_of_a_round(launches, batch, splits, idle):
    decode(batch, 1, 8192, 64, 64, torch.float8_e4m3fn)
    assert (field(launches[0], "splits_if_alike"), field(launches[0], "idle_stages")) == (splits, idle)


@pytest.mark.parametrize(("keys", "splits"), [(4096, 1), (8192, 2)])
def test_splits_for_ragged_lengths_take_a_twentieth_of_the_cache_at_most(launches, keys, splits):
    decode(8, 16, keys, 64, 128)
    assert field(launches[0], "splits") == splits


def test_only_the_last_sweep_is_wide(launches):
    batch, heads = 32, 16
    flash_ck.flash_attn_func(*[empty(batch, 1024, heads, 128)] * 3, causal=True)
    narrow, last = (field(launches[0], name) for name in ("heads_per_sweep", "last_sweep"))
    assert last % narrow == 0 and 0 < narrow < batch * heads - last < last


@pytest.mark.parametrize(("batch", "heads", "copies"), [(4096, 4, 4), (16, 256, 1)])
def test_a_large_batch_adds_to_several_copies_of_a_small_gradient(launches, batch, heads, copies):
    x, bias = empty(batch, 49, heads, 32), empty(heads, 49, 49).requires_grad_()
    flash_ck.flash_attn_func(x, x, x, bias=bias).backward(x)
    assert field(launches[-2], "dbias_copy_mask") == copies - 1
