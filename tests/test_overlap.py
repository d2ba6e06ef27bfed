"""Buffers that a caller gives may lie anywhere: beside the inputs, among them, or on them."""

import random

import pytest
import torch

from flash_ck.interface import passes
from flash_ck.ops import overlap
from tests.support.verify import same_bits

OPTIONS = (0.0, None, True, -1, -1, 0.0, None)


def test_sharing_is_decided_exactly():
    rng, memory, verdicts = random.Random(0), torch.zeros(1024, dtype=torch.uint8), []

    def drawn_view():
        axes = range(rng.randint(0, 3))
        typed = memory.view(rng.choice([torch.uint8, torch.int16, torch.int32]))
        return typed.as_strided(
            [rng.randint(0, 4) for _ in axes], [rng.randint(0, 20) for _ in axes], rng.randint(0, 9)
        )

    for _ in range(1500):
        a, b = drawn_view(), drawn_view()
        memory.zero_()
        a.fill_(-1 if a.dtype.is_signed else 1)
        verdicts.append(overlap.share(a, b))
        assert verdicts[-1] == bool(b.any())
    assert 200 < sum(verdicts) < 1300


def test_large_views_that_interleave_share_nothing():
    q, k, v = torch.empty(4, 4096, 3, 8, 16, dtype=torch.bfloat16).unbind(2)
    assert not (overlap.share(q, k) or overlap.share(k[:, ::2], k[:, 1::2]) or overlap.share(v[..., :8], v[..., 8:]))
    assert overlap.share(k[:, ::2], k[:, 3::3])


def test_out_may_interleave_with_q(backend):
    _, k, v = backend.qkv(1, 40, 40)
    q, out = backend.randn(1, 40, 2, 2, 64).unbind(2)
    call = passes.call_of(q, k, v, OPTIONS)
    assert same_bits(passes.forward(call, out=out)[0], passes.forward(call)[0])


def test_gradients_may_overwrite_the_inputs_but_not_one_another(backend):
    q, k, v = backend.qkv(1, 140, 140)
    call, dout = passes.call_of(q, k, v, OPTIONS), torch.randn_like(q)
    out, lse, *_ = passes.forward(call)
    with pytest.raises(ValueError, match="dq must not share memory with dv"):
        passes.backward(call, out, lse, dout, (out, None, out), None, True)
    expected = passes.backward(call, out, lse, dout, (None, None, None), None, True)
    assert all(map(same_bits, passes.backward(call, out, lse, dout, (k, dout, q), None, True), expected))
