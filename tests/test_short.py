"""Short sequences: small blocks forward, and one launch backward. And backward passes that several blocks share."""

import pytest
import torch

from tests.support import layouts
from tests.support.verify import same_bits, verify


def shifted(backend, *sizes, **options):
    return [x + 0.5 for x in backend.qkv(*sizes, **options)]


def backward_of(launched):
    return next(solution for solution in launched if solution.problem.op == "bwd")


@pytest.mark.core
@pytest.mark.parametrize("keys", [13, 77])
def test_many_short_sequences(backend, keys):
    q, k, v = shifted(backend, 300 if backend.is_gpu else 6, keys, keys, 4)
    with backend.record() as launched:
        verify(backend, q, k, v, causal=True, through_lse=True)
    assert len(backward_of(launched).kernels) == 1 or backend.prefers_cdna


@pytest.mark.parametrize("keys", [16, 30, 49, 128])
@pytest.mark.parametrize("d", [32, 80])
def test_each_class_of_lengths(backend, keys, d):
    batch = 300 if backend.is_gpu else 6
    lengths = {name: torch.randint(keys + 1, (batch,), device=backend.device) for name in ("seqused_q", "seqused_k")}
    verify(backend, *shifted(backend, batch, keys, keys, 4, 2, d), layouts.varlen, **lengths)


@pytest.mark.core
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (20, 3)}], ids=str)
def test_sequences_that_are_longer_than_their_hint(backend, options):
    lengths = {"seqused_q": backend.index([70, 9, 0, 30]), "seqused_k": backend.index([50, 16, 20, 0])}

    def attend(**arguments):
        return layouts.varlen(max_seqlens=(12, 12), **arguments)

    sink = backend.randn(2, dtype=torch.float32)
    verify(
        backend, *shifted(backend, 4, 70, 50, 2, 1), attend, learnable_sink=sink, through_lse=True, **lengths, **options
    )


def test_one_launch_has_every_feature(backend):
    q, k, v = shifted(backend, 3, 49, 49, 2, 1, 32)
    options = {"bias": backend.randn(1, 2, 49, 56)[..., :49], "attn_mask": backend.rand(3, 1, 49, 49) < 0.8}
    options |= {"softcap": 8.0, "alibi_slopes": backend.rand(2) / 8, "dropout_p": 0.2}
    verify(backend, q, k, v, score_mod=lambda score, b, h, i, j: score * 0.5, **options)


@pytest.mark.cdna
@pytest.mark.core
@pytest.mark.parametrize(("keys", "deterministic"), [(60, True), (130, False)])
def test_few_keys_under_many_queries(backend, keys, deterministic):
    q, k, v = shifted(backend, 1, 1500 if backend.is_gpu else 900, keys, 1)
    dout = backend.randn(*q.shape)
    with backend.record() as launched:
        found = verify(backend, q, k, v, dout=dout, deterministic=deterministic)
    assert backward_of(launched).problem.split_heads or keys > 128 or backend.prefers_cdna
    if deterministic:
        again = verify(backend, q, k, v, dout=dout, deterministic=True)
        assert all(same_bits(found[name], again[name]) for name in found)


@pytest.mark.cdna
@pytest.mark.parametrize("function", [layouts.dense, layouts.varlen])
def test_a_group_is_shared_out_by_heads_and_by_queries(backend, function):
    lengths = {"seqused_q": backend.index([590]), "seqused_k": backend.index([129])}
    with backend.record() as launched:
        verify(backend, *shifted(backend, 1, 600, 130, 4, 1), function, causal=True, diagonal="top_left", **lengths)
    assert backward_of(launched).problem.split_heads or not backend.is_gpu
