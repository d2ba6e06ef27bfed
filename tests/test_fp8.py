"""The fp8 forward: an fp8 cache under 16-bit queries, and fp8 throughout."""

import math
from functools import partial

import pytest
import torch

import flash_ck
from tests.support import layouts, reference
from tests.support.verify import same_bits, verify, verify_result

core, gpu = pytest.mark.core, pytest.mark.gpu


def quantised(backend, tensors, names="qkv"):
    """The tensors, those named now in fp8, and descales that differ by sequence and KV head."""
    batch, _, kv_heads, _ = tensors[1].shape
    descales = {f"{name}_descale": (backend.rand(batch, kv_heads) + 0.5) / 16 for name in names}
    stored = [(x * 16).to(backend.fp8) if name in names else x for name, x in zip("qkv", tensors, strict=True)]
    return stored, descales


def verify_all_fp8(backend, tensors, attend=layouts.dense, **options):
    """A target without fp8 matrix instructions may refuse."""
    stored, descales = quantised(backend, tensors)
    try:
        verify(backend, *stored, attend, train=(), **{**descales, **options})
    except (TypeError, ValueError) as error:
        if backend.arch in (None, "gfx942", "gfx950") or backend.is_hopper:
            raise
        assert "fp8" in str(error) or "float8" in str(error)


@pytest.mark.parametrize("attend", [layouts.cached, pytest.param(layouts.paged, marks=core)])
@pytest.mark.parametrize("queries", [1, 140])
def test_fp8_cache(backend, attend, queries):
    stored, descales = quantised(backend, backend.qkv(2, queries, 300, 4, 2), "kv")
    verify(backend, *stored, attend, train=(), seqused_k=backend.index([300, 131]), causal=True, **descales)


@pytest.mark.parametrize(
    ("d", "dv", "page"), [pytest.param(80, 48, 48, marks=core), (16, 144, 7), pytest.param(256, 256, 16, marks=gpu)]
)
def test_decode_from_fp8_pages_at_any_head_dim(backend, d, dv, page):
    """The window starts within a page."""
    stored, descales = quantised(backend, backend.qkv(2, 2, 300, 4, 2, d, dv), "kv")
    options = {"seqused_k": backend.index([300, 131]), "window_size": (200, 0), **descales}
    verify(backend, *stored, partial(layouts.paged, page=page), train=(), **options)


@pytest.mark.core
def test_a_bf16_query_keeps_its_range_over_an_fp8_cache(backend):
    """NVIDIA decodes in fp16. Neither a query's size nor a weight far below the greatest may be lost to that."""
    q, k, v = backend.qkv(4, 1, 700, 4, 1)
    sizes = backend.index([2.0**60, 2.0**-60, 1, 0], torch.float32).view(4, 1)
    q[2, :, :, 0], k[2, :, :, 0], k[2, -1, :, 0], v[2, -1] = 16, 0, 8, 0  # a sink with no value outweighs the rest
    q[2, :, :, 1:] /= 64
    stored = q * sizes.view(4, 1, 1, 1).bfloat16(), k.to(backend.fp8), (v + 2 * v.ne(0)).to(backend.fp8)
    verify(backend, *stored, layouts.cached, train=(), k_descale=1 / sizes.clamp(min=2.0**-60))


def test_fp8_cache_under_fp16_with_scalar_descales(backend):
    stored, _ = quantised(backend, backend.qkv(2, 3, 300, 4, 2, 128, dtype=torch.float16), "kv")
    used = {"seqused_q": backend.index([3, 1]), "seqused_k": backend.index([300, 131])}
    descales = {"k_descale": 0.05, "v_descale": backend.rand() / 8}
    verify(backend, *stored, layouts.unified, train=(), causal=True, **used, **descales)


@pytest.mark.parametrize(
    ("d", "length", "causal"),
    [
        (64, 270, False),
        pytest.param(128, 270, True, marks=core),
        (128, 1, True),
        pytest.param(128, 3000, True, marks=gpu),
        pytest.param(256, 700, False, marks=gpu),
    ],
)
def test_all_fp8(backend, d, length, causal):
    verify_all_fp8(backend, backend.qkv(2, length, length + 30, 2, 1, d), causal=causal)


@pytest.mark.parametrize("attend", [layouts.varlen, layouts.unified])
def test_all_fp8_ragged(backend, attend):
    used = {"seqused_q": backend.index([140, 1]), "seqused_k": backend.index([150, 300])}
    verify_all_fp8(backend, backend.qkv(2, 140, 300, 4, 2), attend, window_size=(200, 0), **used)


def test_all_fp8_with_bias_mask_and_sink(backend):
    features = {"bias": backend.randn(2, 70, 200), "attn_mask": backend.rand(70, 200) < 0.7, "softcap": 5.0}
    verify_all_fp8(backend, backend.qkv(1, 70, 200), learnable_sink=backend.randn(2), **features)


@pytest.mark.parametrize("rotary", [False, pytest.param(True, marks=core)])
def test_append_quantises_and_saturates(backend, rotary):
    q, new_k, new_v = backend.qkv(2, 3, 3, 4, 2)
    (_, k, v), _ = quantised(backend, backend.qkv(2, 0, 140, 2), "kv")
    new_v[0, 0, 0, :2] = backend.index([1e4, -1e4], q.dtype)
    # Powers of two, so that dividing and multiplying by a reciprocal agree.
    descales = {"k_descale": 2.0 ** backend.index([[-4, -3], [-5, -4]]), "v_descale": 2.0 ** backend.index(-3)}
    angles = backend.rand(140, 16) * 6
    tables = (angles.cos().to(q.dtype), angles.sin().to(q.dtype)) if rotary else (None, None)
    before = [x.float() for x in (k, v)]

    options = {"causal": True, **descales}
    out, lse = flash_ck.flash_attn_with_kvcache(q, k, v, new_k, new_v, *tables, 130, return_lse=True, **options)

    if rotary:
        positions = backend.index([[130, 131, 132]])
        q, new_k = (reference.rotate(x, *tables, positions, True) for x in (q, new_k))
    fp8 = torch.finfo(backend.fp8)
    for cache, wanted, new, descale in zip((k, v), before, (new_k, new_v), descales.values(), strict=True):
        wanted[:, 130:133] = (new / descale.expand(2, 2)[:, None, :, None]).clamp(-fp8.max, fp8.max)
        # Half an ulp of e4m3; a rotated key may have been rounded to 16 bits on its way.
        torch.testing.assert_close(cache.float(), wanted, rtol=2**-4 + 2**-8, atol=fp8.smallest_normal / 16)
    verify_result(backend, out, lse, q.to(out.dtype), k[:, :133], v[:, :133], **options)


@pytest.mark.parametrize(
    ("in_fp8", "interleaved"),
    [pytest.param("q k tables", True, marks=core), ("q k", False), ("q", True), ("q tables", False), ("k", False)],
)
def test_rotary_rounds_once_and_saturates(backend, in_fp8, interleaved):
    """A new key that is already fp8 is in the cache's units, so only a wider one is divided."""
    if "q" in in_fp8 and backend.arch not in (None, "gfx942", "gfx950", "sm_90a"):
        pytest.skip("the target has no fp8 products")
    largest = torch.finfo(backend.fp8).max

    def as_fp8(x):
        return x.clamp(-largest, largest).to(backend.fp8)

    def stored(x, name):
        return as_fp8(x) if name in in_fp8 else x.bfloat16()

    q, new_k, new_v = (x.float() for x in backend.qkv(2, 3, 3, 4, 2))
    k, v = map(as_fp8, backend.qkv(2, 0, 140, 2)[1:])
    angles = backend.rand(140, 16) * 6
    angles[130], q[0, 0, 0], new_k[0, 0, 0] = math.pi / 4, largest, largest
    q, new_k, new_v = stored(q, "q"), stored(new_k, "k"), stored(new_v, "k")
    tables = (stored(angles.cos(), "tables"), stored(angles.sin(), "tables"))
    options = {"causal": True, "k_descale": 0.5, "v_descale": 0.25, "q_descale": 2.0}

    positions, wanted = backend.index([[130, 131, 132]]), [k.clone(), v.clone()]
    rotated_q, rotated_k = (reference.rotate(x, *tables, positions, interleaved).float() for x in (q, new_k))
    for cache, new, name in zip(wanted, (rotated_k, new_v.float()), ("k_descale", "v_descale"), strict=True):
        cache[:, 130:133] = as_fp8(new if "k" in in_fp8 else new / options[name])

    new = (new_k, new_v, *tables, 130)
    results = flash_ck.flash_attn_with_kvcache(
        q, k, v, *new, rotary_interleaved=interleaved, return_lse=True, **options
    )
    assert torch.equal(k.float(), wanted[0].float()) and torch.equal(v.float(), wanted[1].float())
    verify_result(backend, *results, stored(rotated_q, "q"), k[:, :133], v[:, :133], **options)


@pytest.mark.parametrize(
    ("name", "dtypes"),
    [
        ("rotary_cos", (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fn)),
        ("rotary_cos", (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e4m3fnuz)),
        ("rotary_sin", (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.bfloat16)),
    ],
)
def test_other_rotary_tables_are_refused(name, dtypes):
    q, cos, sin = (
        torch.ones(shape).to(dtype) for shape, dtype in zip([(1, 1, 1, 16), (8, 4), (8, 4)], dtypes, strict=True)
    )
    cache = torch.zeros(1, 8, 1, 16).to(torch.float8_e4m3fn)
    with pytest.raises(TypeError, match=f"^{name} must"):
        flash_ck.flash_attn_with_kvcache(q, cache, cache, q, q, cos, sin, 3)
    assert not cache.float().any()


def test_append_copies_keys_that_are_already_fp8(backend):
    (q, k, v), descales = quantised(backend, backend.qkv(2, 1, 20), "kv")
    new_k, new_v = k[:, :1].clone(), v[:, :1].clone()
    flash_ck.flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=9, causal=True, **descales)
    assert same_bits(k[:, 9:10], new_k) and same_bits(v[:, 9:10], new_v)


@pytest.mark.core
@pytest.mark.parametrize(
    ("dialect", "values"), [(torch.float8_e4m3fn, [1, 0]), (torch.float8_e4m3fnuz, [0.5, math.nan])], ids=["fn", "fnuz"]
)
def test_dialect_follows_the_dtype_or_is_refused(backend, dialect, values):
    q = backend.randn(2, 1, 1, 64)
    v = backend.index([0x38, 0x80], torch.uint8).view(2, 1, 1, 1).repeat(1, 1, 1, 64)
    try:
        out = flash_ck.flash_attn_with_kvcache(q, torch.zeros_like(v).view(dialect), v.view(dialect), causal=True)
    except (TypeError, ValueError) as error:
        assert backend.has_kernels and dialect != backend.fp8 and "e4m3" in str(error)
    else:
        expected = backend.index(values, q.dtype).view(2, 1, 1, 1).expand_as(out)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dialect", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=["fn", "fnuz"])
def test_an_append_is_served_or_refused_whole(backend, dialect):
    """A target has products for one dialect at most."""
    q, k, v = backend.qkv(1, 1, 8, dtype=dialect)
    expected = k.clone()
    try:
        flash_ck.flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=3)
        expected[:, 3] = q[:, 0]
    except (TypeError, ValueError) as error:
        assert backend.has_kernels and "e4m3" in str(error)
    assert same_bits(k, expected)
