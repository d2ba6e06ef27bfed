"""What changes a score or the softmax: softcap, ALiBi, bias, masks and sinks, alone and together."""

import math

import pytest
import torch

from tests.support import layouts, reference
from tests.support.verify import verify

core, gpu = pytest.mark.core, pytest.mark.gpu

BATCH, HEADS, QUERIES, KEYS = 2, 2, 140, 203
BROADCASTS = [
    (BATCH, HEADS, QUERIES, KEYS),
    (1, HEADS, QUERIES, KEYS),
    (BATCH, 1, 1, KEYS),
    (BATCH, HEADS, QUERIES, 1),
    (QUERIES, KEYS),
    (KEYS,),
    (),
]


@pytest.fixture
def qkv(backend):
    return backend.qkv(BATCH, QUERIES, KEYS, HEADS, 1)


def every_feature(backend, batch, heads, queries, keys):
    return {
        "softcap": 5.0,
        "alibi_slopes": backend.rand(batch, heads) / 20,
        "bias": backend.randn(batch, heads, queries, keys, dtype=torch.float16),
        "attn_mask": (backend.rand(batch, 1, queries, keys) < 0.8).int(),
        "learnable_sink": backend.randn(heads, dtype=torch.float32) + 2,
    }


@pytest.mark.parametrize(("softcap", "spread"), [(1.0, 10), (30.0, 3)])
def test_softcap(backend, qkv, softcap, spread):
    q, k, v = qkv
    verify(backend, q * spread, k, v, softcap=softcap, causal=True)


@pytest.mark.parametrize("shape", [(HEADS,), (BATCH, HEADS)], ids=str)
@pytest.mark.parametrize("band", [{"causal": True}, {"window_size": (90, 40), "diagonal": "top_left"}, {}], ids=str)
def test_alibi(backend, qkv, shape, band):
    verify(backend, *qkv, alibi_slopes=backend.rand(*shape) * 0.3, **band)


@pytest.mark.parametrize("shape", BROADCASTS, ids=str)
def test_bias_broadcasts(backend, qkv, shape):
    verify(backend, *qkv, bias=backend.randn(*shape), causal=True, through_lse=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_bias_has_its_own_dtype(backend, qkv, dtype):
    verify(backend, *qkv, bias=backend.randn(HEADS, QUERIES, KEYS, dtype=dtype))


@pytest.mark.parametrize("train", [("bias",), ("q", "k", "v")], ids=["only bias", "all but bias"])
def test_bias_trained_alone_or_fixed(backend, qkv, train):
    verify(backend, *qkv, bias=backend.randn(1, 1, QUERIES, KEYS), causal=True, train=train)


@pytest.mark.parametrize("shape", BROADCASTS[1:], ids=str)
def test_broadcast_bias_gradient_is_deterministic_on_request(backend, qkv, shape):
    """Under a heavy sink, even a bias that is the same for all keys has a large gradient."""
    options = {"bias": backend.randn(*shape), "dout": torch.rand_like(qkv[0]), "causal": True, "deterministic": True}
    q, k, v = qkv
    options["learnable_sink"] = backend.rand(HEADS) + 4
    assert torch.equal(*(verify(backend, q, k, v + 1, **options)["dbias"] for _ in range(2)))


@pytest.mark.core
@pytest.mark.parametrize("shape", [(2, 1, 1104), (2, 1, 1)], ids=str)
def test_deterministic_sums_of_rows_that_take_several_waves(backend, shape):
    q, k, v = backend.qkv(3, 21, 1104, 2, 1)
    options = {"bias": backend.randn(*shape, dtype=torch.float32), "learnable_sink": backend.rand(2) + 6}
    verify(backend, q, k, v + 1, dout=torch.rand_like(q), deterministic=True, **options)


@pytest.mark.parametrize("keys", [0, 1])
def test_deterministic_bias_gradient_without_keys_to_sum(backend, keys):
    verify(backend, *backend.qkv(2, 9, keys), bias=backend.randn(9, 1), deterministic=True, through_lse=True)


def test_bias_of_minus_infinity_masks(backend, qkv):
    bias = backend.randn(QUERIES, KEYS)
    bias[3], bias[100:, :130] = -math.inf, -math.inf
    verify(backend, *qkv, bias=bias, causal=True)


@pytest.mark.parametrize("shape", BROADCASTS[:-1], ids=str)
def test_mask_broadcasts(backend, qkv, shape):
    verify(backend, *qkv, attn_mask=backend.rand(*shape) < 0.6, causal=True)


@pytest.mark.parametrize(
    ("dtype", "visible"), [(torch.int8, -128), (torch.uint8, 2), (torch.int32, 2**16), (torch.int64, 2**32)]
)
def test_any_non_zero_mask_value_is_visible(backend, qkv, dtype, visible):
    mask = (backend.rand(QUERIES, KEYS) < 0.5).to(dtype) * visible
    mask[7] = 0
    verify(backend, *qkv, attn_mask=mask, causal=True, train=())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("keys", [KEYS, 50, 0])
def test_sink(backend, dtype, keys):
    """With fewer keys than queries, the first queries see the sink alone."""
    sink = backend.index([3, -1, 60, -math.inf], dtype)
    qkv = backend.qkv(BATCH, QUERIES, keys, 4, 2)
    verify(backend, *qkv, learnable_sink=sink, causal=True, through_lse=True, seqused_q=backend.index([QUERIES, 70]))


@pytest.mark.core
@pytest.mark.parametrize(("batch", "queries"), [(300, 7), (1, 2100)])
def test_a_sinks_gradient_counts_each_of_many_queries_once(backend, batch, queries):
    q, k, v = backend.qkv(batch, queries, 3, 2, 1)
    verify(backend, q, k, v + 2, dout=torch.rand_like(q), learnable_sink=backend.rand(2), train=("learnable_sink",))


def test_sink_trained_alone(backend, qkv):
    verify(backend, *qkv, learnable_sink=backend.index([3, 5], torch.float32), causal=True, train=("learnable_sink",))


def compiled(*tensors, **options):
    return torch.compile(layouts.dense, fullgraph=True, backend="aot_eager")(*tensors, **options)


@pytest.mark.parametrize("attend", [layouts.dense, pytest.param(layouts.varlen, marks=core), compiled])
@pytest.mark.parametrize(("sink", "size"), [(19.0, 1.0), (3.0, 2**-17)], ids=["heavy sink", "tiny values"])
def test_sink_gradient_where_an_fp16_output_is_subnormal(backend, attend, sink, size):
    """dout is large, as under loss scaling. It is held to float64 itself too, since plain fp16 is no yardstick here."""
    q, k, v = backend.qkv(2, 70, 50, dtype=torch.float16)
    v, dout, sink = v * size, torch.randn_like(q) * 256, backend.index([sink, sink + 1], torch.float32)
    used = {"seqused_q": backend.index([70, 9]), "seqused_k": backend.index([50, 33])}
    found = verify(backend, q, k, v, attend, train=("learnable_sink",), dout=dout, learnable_sink=sink, **used)
    assert found["out"].abs().max() < torch.finfo(torch.float16).smallest_normal

    exact = reference.attention(q, k, v, torch.float64, learnable_sink=sink, **used)
    terms = -exact.sink_p[..., 0] * (exact.out * dout).sum(-1).mT
    allowed = 2 * torch.finfo(torch.float16).eps * terms.norm(dim=(0, 2))
    assert ((found["dlearnable_sink"] - terms.sum((0, 2))).abs() < allowed).all()


@pytest.mark.cdna
@pytest.mark.parametrize("attend", [layouts.dense, pytest.param(layouts.varlen, marks=core)])
def test_everything_at_once(backend, attend):
    used = {"seqused_q": backend.index([150, 0, 37]), "seqused_k": backend.index([270, 11, 20])}
    options = {"window_size": (140, 20), "dropout_p": 0.2, **used, **every_feature(backend, 3, 4, 150, 270)}
    verify(backend, *backend.qkv(3, 150, 270, 4, 2), attend, through_lse=True, **options)


@gpu
@pytest.mark.parametrize(("d", "dv"), [(128, 128), (192, 128), (256, 256)])
def test_everything_at_once_on_long_sequences(backend, d, dv):
    options = {"causal": True, "dropout_p": 0.1, **every_feature(backend, 2, 2, 640, 1024)}
    verify(backend, *backend.qkv(2, 640, 1024, 2, 1, d, dv), **options)


@pytest.mark.parametrize("shape", [(BATCH, 1, QUERIES, KEYS), (1, HEADS, 1, KEYS)], ids=str)
def test_varlen_bias_broadcasts(backend, qkv, shape):
    used = {"seqused_q": backend.index([9, QUERIES]), "seqused_k": backend.index([KEYS, 150])}
    verify(backend, *qkv, layouts.varlen, bias=backend.randn(*shape), causal=True, **used)


@pytest.mark.parametrize("num_splits", [1, pytest.param(3, marks=core)])
def test_everything_at_once_on_a_cache(backend, num_splits):
    options = {"seqused_k": backend.index([600, 2]), "causal": True, **every_feature(backend, 2, 6, 3, 600)}
    verify(backend, *backend.qkv(2, 3, 600, 6, 2), layouts.cached, train=(), num_splits=num_splits, **options)
