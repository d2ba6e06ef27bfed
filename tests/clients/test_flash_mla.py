"""FlashMLA's functions: physical slots, its LSE, and DeepSeek V3.2's fp8 rows."""

import inspect
import math

import pytest
import torch

from flash_ck.integrations import flash_mla
from tests.support import layouts, reference
from tests.support.verify import verify, verify_result

HEADS, PAGE, PAGES = 16, 8, 20


def our_lse(lse):
    assert not (lse == -math.inf).any()
    return lse.masked_fill(lse == math.inf, -math.inf)


def scaled_rows(backend, slots):
    """The bytes of each row, and what they stand for. The scales are powers of two, so bf16 holds that exactly."""
    values = backend.randn(slots, 1, 512).to(torch.float8_e4m3fn)
    scales, rotary = (
        torch.randint(-2, 2, (slots, 1, 4), device=backend.device).float().exp2(),
        backend.randn(slots, 1, 64),
    )
    rows = torch.cat([x.view(torch.uint8) for x in (values, scales, rotary)], -1)
    return rows, torch.cat([(values.float() * scales.repeat_interleave(128, -1)).bfloat16(), rotary], -1)


def test_the_parameters_are_flash_mlas():
    decoding = """q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits softmax_scale causal
        is_fp8_kvcache indices attn_sink extra_k_cache extra_indices_in_kvcache topk_length extra_topk_length"""
    prefill = "q kv indices sm_scale d_v attn_sink topk_length"
    for function, names in ((flash_mla.flash_mla_with_kvcache, decoding), (flash_mla.flash_mla_sparse_fwd, prefill)):
        assert list(inspect.signature(function).parameters) == names.split()


def test_dense_decoding(backend):
    def attend(q, k, v, seqused_k, causal):
        pool, _, table = layouts.paginate(k, v, seqused_k, 64)
        metadata = flash_mla.get_mla_metadata(seqused_k, 2 * HEADS, 1)
        out, lse = flash_mla.flash_mla_with_kvcache(q, pool, table, seqused_k, 512, *metadata, causal=causal)
        return out, our_lse(lse)

    q, k, _ = backend.qkv(3, 2, 200, HEADS, 1, d=576)
    verify(backend, q, k, k[..., :512].clone(), attend, train=(), seqused_k=backend.index([200, 0, 65]), causal=True)


@pytest.mark.core
@pytest.mark.parametrize(
    ("is_fp8", "gap"), [(True, 0), (True, 1), (False, 0)], ids=["fp8", "fp8, spaced pages", "bf16"]
)
def test_sparse_decoding(backend, is_fp8, gap):
    q, (rows, keys) = backend.randn(3, 2, HEADS, 576), scaled_rows(backend, PAGES * PAGE)
    indices = torch.randint(-20, len(keys) + 20, (3, 2, 70), device=q.device).int()
    lengths = backend.index([70, 0, 9])
    counted = indices.where(torch.arange(70, device=q.device) < lengths[:, None, None], -1)
    stored = (rows if is_fp8 else keys).clone()
    stored[reference.times_listed(counted, len(keys)).sum((0, 1)) == 0] = 0xFF if is_fp8 else math.nan
    cache = stored.new_zeros(PAGES, PAGE + gap, *stored.shape[1:])[:, :PAGE].copy_(stored.unflatten(0, (PAGES, PAGE)))

    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache, None, None, 512, None, None, 0.05, False, is_fp8, indices, topk_length=lengths
    )
    assert backend.calls[-1].k.data_ptr() == cache.data_ptr()
    keys = keys.expand(3, -1, -1, -1)
    verify_result(backend, out, our_lse(lse), q, keys, keys[..., :512], indices=counted, softmax_scale=0.05)


def test_sparse_prefill_and_its_sink(backend):
    q, kv, _ = (x[0] for x in backend.qkv(1, 5, 100, HEADS, 1, d=576))
    indices = torch.randint(-20, 120, (5, 1, 70), device=q.device).int()
    indices[2] = 2**31 - 1
    out, largest, lse = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.05)
    inputs, options = (
        (q[None], kv[None], kv[None, ..., :512]),
        {"indices": indices.transpose(0, 1), "softmax_scale": 0.05},
    )
    verify_result(backend, out[None], our_lse(lse).T[None], *inputs, **options)
    listed = reference.times_listed(indices, 100) > 0
    scores = (0.05 * q.float() @ kv[:, 0].float().T).where(listed, -math.inf)
    torch.testing.assert_close(largest, scores.amax(-1), atol=1e-3, rtol=0)
    assert largest.is_contiguous() and lse.is_contiguous()

    sink = backend.randn(HEADS, dtype=torch.float32) + 4
    sink[:2] = torch.tensor([-math.inf, 1e3])
    expected = reference.attention(*inputs, torch.float64, learnable_sink=sink, **options).out[0]
    sink[1] = math.inf
    found = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.05, attn_sink=sink)
    torch.testing.assert_close(found[0].double(), expected, atol=0.01, rtol=0.02)
    assert torch.equal(found[1], largest) and torch.equal(found[2], lse)


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles(use_backend, dynamic):
    def step(q, cache, indices, sink, lengths):
        options = {"is_fp8_kvcache": True, "indices": indices, "attn_sink": sink, "topk_length": lengths}
        return flash_mla.flash_mla_with_kvcache(q, cache, None, None, 512, *flash_mla.get_mla_metadata(), **options)

    cpu = use_backend("torch")
    cache = scaled_rows(cpu, 12)[0].view(3, 4, 1, -1)[:, :3]
    inputs = cpu.randn(2, 1, 4, 576), cache, torch.randint(9, (2, 1, 5)), torch.randn(4), cpu.index([0, 3])
    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=dynamic)(*inputs), step(*inputs)
    )


INDICES = torch.zeros(1, 1, 4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("k_cache", {"k_cache": torch.zeros(1, 2, 1, 584, dtype=torch.uint8)}),
        ("k_cache", {"is_fp8_kvcache": False}),
        ("q", {"q": torch.zeros(1, 1, 2, 512, dtype=torch.bfloat16)}),
        ("head_dim_v", {"head_dim_v": 256}),
        ("causal", {"causal": True}),
        ("is_fp8_kvcache", {"indices": None}),
        ("block_table", {"indices": None, "is_fp8_kvcache": False}),
        ("indices", {"indices": INDICES[0]}),
        ("attn_sink", {"attn_sink": torch.zeros(3)}),
        *((name, {name: INDICES}) for name in ("num_splits", "topk_length", "extra_k_cache")),
        *((name, {name: INDICES}) for name in ("extra_indices_in_kvcache", "extra_topk_length")),
    ],
)
def test_a_refusal_names_its_argument(name, arguments):
    good = {"q": torch.zeros(1, 1, 2, 576, dtype=torch.bfloat16), "k_cache": torch.zeros(1, 2, 1, 656).byte()}
    good |= dict.fromkeys(("block_table", "cache_seqlens", "tile_scheduler_metadata"))
    good |= {"head_dim_v": 512, "is_fp8_kvcache": True, "indices": INDICES}
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        flash_mla.flash_mla_with_kvcache(**good | arguments)
