"""Each query's largest visible score."""

import math

import pytest
import torch

import flash_ck
from tests.support import layouts, reference, tolerance
from tests.support.verify import verify


def check(found, q, k, v, num_splits=0, **options):
    exact, plain = (reference.attention(q, k, v, dtype, **options) for dtype in (torch.float64, torch.float32))
    least = tolerance.lse_floor(exact, q.dtype)
    assert found.dtype == torch.float32 and not found.requires_grad
    tolerance.assert_within("max", found, exact.scores.amax(-1), plain.scores.amax(-1), tolerance.FORWARD_FACTOR, least)


@pytest.mark.cdna
@pytest.mark.core
@pytest.mark.parametrize("num_splits", [1, 3])
def test_beside_the_other_results(backend, num_splits):
    """The sink is no score, and a query that is dead or sees no key has -inf."""
    q, k, v = backend.qkv(2, 150, 300, 2, 1)
    options = {"window_size": (40, 0), "diagonal": -5, "seqused_q": backend.index([150, 20]), "num_splits": num_splits}
    options["learnable_sink"] = 20 + backend.rand(2)
    found = []

    def attend(**arguments):
        *results, largest = layouts.dense(return_max_logits=True, **arguments)
        found.append(largest)
        return results

    verify(backend, q, k, v, attend, through_lse=True, **options)
    check(found[0], q, k, v, **options)


@pytest.mark.parametrize("scale", [-0.3, 0.0, 40.0])
def test_it_is_the_score_after_every_change(backend, scale):
    q, k, v = backend.qkv(1, 70, 200, 2)
    options = {"softmax_scale": scale, "bias": backend.randn(1, 2, 70, 200), "attn_mask": backend.rand(70, 200) < 0.5}
    options["score_mod"] = lambda score, b, h, i, j: score - (i - j).abs() / 64
    _, largest = flash_ck.flash_attn_func(q, k, v, return_max_logits=True, **options)
    check(largest, q, k, v, **options)
    options = {"softmax_scale": scale, "causal": True}
    check(flash_ck.flash_attn_func(q, k, v, return_max_logits=True, **options)[1], q, k, v, **options)


def test_varlen_and_packed(backend):
    qkv, ends = backend.randn(1, 50, 3, 2, 64), backend.index([0, 20, 47])
    _, lse, _, largest = flash_ck.flash_attn_varlen_qkvpacked_func(
        qkv[0], ends, 30, return_attn_probs=True, return_max_logits=True
    )
    assert largest.shape == lse.shape and (largest[:, 47:] == -math.inf).all()
    check(largest[None, :, 20:47], *qkv[:, 20:47].unbind(2))
    _, none = flash_ck.flash_attn_varlen_qkvpacked_func(qkv[0], ends[:1], 0, return_max_logits=True)
    assert (none == -math.inf).all()


def test_compiled_and_under_vmap(use_backend):
    q, k, v = use_backend("torch").qkv(2, 9, 20, dtype=torch.float32)

    def attend(q):
        return flash_ck.flash_attn_func(q, k, v, causal=True, return_max_logits=True)

    out, largest = torch.compile(attend, fullgraph=True, dynamic=True)(q.requires_grad_())
    check(largest, q, k, v, causal=True)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), q) for x in (out, attend(q)[0])))
    check(torch.vmap(attend)(torch.stack([-q, q]))[1][1], q, k, v, causal=True)
