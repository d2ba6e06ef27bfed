"""The distribution named flash_attn_3, called as its clients call it."""

import importlib
import importlib.metadata
import inspect
import math

import pytest
import torch

from tests.support import layouts, reference
from tests.support.verify import same_bits, verify, verify_result

CHUNK = 24
TAIL = "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits pack_gqa"
TAIL += " deterministic sm_margin return_attn_probs"
PARAMETERS = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_varlen_func": f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k {TAIL}",
    "flash_attn_qkvpacked_func": """qkv softmax_scale causal q_descale k_descale v_descale window_size attention_chunk
        softcap deterministic num_heads_q sm_margin return_attn_probs""",
    "flash_attn_with_kvcache": """q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx
        cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens q_descale k_descale v_descale
        softmax_scale causal window_size attention_chunk softcap rotary_interleaved scheduler_metadata num_splits
        pack_gqa sm_margin return_softmax_lse""",
    "flash_attn_combine": "out_partial lse_partial out out_dtype",
    "get_scheduler_metadata": """batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim cache_seqlens
        qkv_dtype headdim_v cu_seqlens_q cu_seqlens_k_new cache_leftpad page_size max_seqlen_k_new causal window_size
        attention_chunk has_softcap num_splits pack_gqa sm_margin""",
    "_flash_attn_forward": """q k v k_new v_new qv out_ cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k
        max_seqlen_q max_seqlen_k page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary q_descale
        k_descale v_descale softmax_scale causal window_size_left window_size_right attention_chunk softcap
        rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin""",
    "_flash_attn_backward": """dout q k v out softmax_lse cu_seqlens_q cu_seqlens_k sequed_q sequed_k max_seqlen_q
        max_seqlen_k dq dk dv softmax_scale is_causal window_size_left window_size_right softcap deterministic
        sm_margin""",
}
SCORES = {"softmax_scale": 0.2, "softcap": 3.0}


@pytest.fixture
def cpu(use_backend):
    """For the tests of how arguments are passed on, which need no kernel of their own."""
    return use_backend("torch")


def chunk_mask(chunk, seqlens_q, seqlens_k):
    """The reference's keywords for `attention_chunk`."""
    offsets = seqlens_k - seqlens_q
    return {"mask_mod": lambda b, h, i, j: (i + offsets[b]) // chunk == j // chunk} if chunk else {}


def descales(backend, batch, kv_heads):
    return {f"{name}_descale": backend.rand(batch, kv_heads) + 0.5 for name in "qkv"}


def test_it_looks_like_flash_attention_3_to_clients(fa3, compat_site):
    found = next(iter(importlib.metadata.distributions(name="flash-attn-3", path=[str(compat_site)])))
    assert found.version == importlib.import_module("flash_attn_3").__version__ == "3.0.0"
    assert found.read_text("top_level.txt").split() == ["flash_attn_3", "flash_attn_interface"]
    for name, parameters in PARAMETERS.items():
        function = getattr(fa3, name)
        assert function is getattr(importlib.import_module("flash_attn_3.flash_attn_interface"), name)
        assert inspect.isfunction(function) and inspect.getfullargspec(function).args == parameters.split()


@pytest.mark.parametrize("band", [{"causal": True}, {"window_size": (9, 40)}], ids=str)
@pytest.mark.parametrize(("chunk", "compiled"), [(0, False), (CHUNK, False), (CHUNK, True)])
def test_dense(cpu, fa3, band, chunk, compiled):
    function = torch.compile(fa3.flash_attn_func, fullgraph=True, backend="eager") if compiled else fa3.flash_attn_func

    def attend(q, k, v, mask_mod=None, **options):
        return function(q, k, v, attention_chunk=chunk, pack_gqa=True, return_attn_probs=True, **options)

    mask = chunk_mask(chunk, cpu.index([40, 40]), cpu.index([50, 50]))
    verify(cpu, *cpu.qkv(2, 40, 50, 4, 2, 32, 16), attend, **band, **SCORES, **mask)


def test_qv_is_refused_only_when_a_gradient_is_asked_for(cpu, fa3):
    (q, k, v), qv = cpu.qkv(2, 5, 30, 4, 1, 16, 32), cpu.randn(2, 5, 4, 32)
    out, lse = fa3.flash_attn_func(q.requires_grad_(), k, v, qv=qv, return_attn_probs=True)
    verify_result(cpu, out, lse, q, k, v, qv=qv)
    with pytest.raises(ValueError, match="no backward pass with qv"):
        out.sum().backward()


def test_fp8(cpu, fa3):
    q, k, v = cpu.qkv(2, 20, 30, 4, 2, dtype=cpu.fp8)
    scales = descales(cpu, 2, 2)
    out, lse = fa3.flash_attn_func(q, k, v, num_splits=2, return_attn_probs=True, **scales)
    verify_result(cpu, out, lse, q, k, v, **scales)
    assert cpu.calls[-1].num_splits == 2 and torch.equal(fa3.flash_attn_func(q, k, v, num_splits=2, **scales), out)


@pytest.mark.parametrize("heads", [2, 6])
def test_packed(cpu, fa3, heads):
    def attend(q, k, v, mask_mod, **options):
        qkv, layout = (torch.stack([q, k, v], 2), {}) if heads == 2 else (torch.cat([q, k, v], 2), {"num_heads_q": 6})
        return fa3.flash_attn_qkvpacked_func(qkv, attention_chunk=CHUNK, return_attn_probs=True, **layout, **options)

    mask = chunk_mask(CHUNK, cpu.index([40]), cpu.index([40]))
    verify(cpu, *cpu.qkv(1, 40, 40, heads, 2), attend, causal=True, window_size=(9, -1), **SCORES, **mask)


def padded(out, lse, batch):
    """The results for sequences that each have the same number of slots."""
    return out.unflatten(0, (batch, -1)), lse.unflatten(1, (batch, -1)).transpose(0, 1)


@pytest.mark.parametrize("chunk", [0, CHUNK])
@pytest.mark.parametrize("used", [False, True])
def test_varlen(cpu, fa3, chunk, used):
    def attend(q, k, v, seqused_q, seqused_k, mask_mod=None, **options):
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        lengths = (cpu.index([0, 30, 60]), cpu.index([0, 50, 100]), 30, 50, *[seqused_q, seqused_k] * used)
        results = fa3.flash_attn_varlen_func(
            *tokens, *lengths, attention_chunk=chunk, return_attn_probs=True, **options
        )
        return padded(*results, 2)

    seqused_q, seqused_k = map(cpu.index, ([30, 11], [17, 45]) if used else ([30, 30], [50, 50]))
    options = {"seqused_q": seqused_q, "seqused_k": seqused_k, **chunk_mask(chunk, seqused_q, seqused_k)}
    verify(cpu, *cpu.qkv(2, 30, 50, 4, 2), attend, causal=True, **SCORES, **options)


@pytest.mark.parametrize("chunk", [0, CHUNK])
@pytest.mark.parametrize("private", [False, True])
def test_a_step_that_rotates_and_appends(cpu, fa3, chunk, private):
    (q, k_cache, v_cache), (_, k, v) = cpu.qkv(2, 3, 64, 4, 2), cpu.qkv(2, 0, 3, 2)
    lengths, entries, leftpad, angles = cpu.index([27, 50]), cpu.index([1, 0]), 5, cpu.rand(64, 8) * 2 * math.pi
    tables, slots = (angles.cos().bfloat16(), angles.sin().bfloat16()), lengths[:, None] + torch.arange(3)
    rotated_q, rotated_k = (reference.rotate(x, *tables, slots, False).bfloat16() for x in (q, k))
    places = (entries[:, None].long(), slots.long())
    after = [k_cache.index_put(places, rotated_k), v_cache.index_put(places, v)]

    scores = SCORES | {"causal": True} | descales(cpu, 2, 2) | {"k_descale": None, "v_descale": None}
    options = scores | {"attention_chunk": chunk, "rotary_interleaved": False}
    options |= {"scheduler_metadata": fa3.get_scheduler_metadata(2, 3, 64, 4, 2, 64, lengths)}
    tensors, pads = (q, k_cache, v_cache, k, v), cpu.index([leftpad] * 2)
    if private:
        options |= {"rotary_cos": tables[0], "rotary_sin": tables[1], "out_": torch.empty_like(q)}
        results = fa3._flash_attn_forward(*tensors, seqused_k=lengths, kv_batch_idx=entries, leftpad_k=pads, **options)
        assert results[0] is options["out_"]
    else:
        results = fa3.flash_attn_with_kvcache(
            *tensors, None, *tables, lengths, entries, pads, rotary_seqlens=lengths, return_softmax_lse=True, **options
        )
    out, lse, _, _ = results
    assert torch.equal(k_cache, after[0]) and torch.equal(v_cache, after[1])
    live = lengths + 3 - leftpad
    keys = (x[entries, leftpad:] for x in after)
    verify_result(cpu, out, lse, rotated_q, *keys, seqused_k=live, **scores, **chunk_mask(chunk, 3, live))


@pytest.mark.parametrize("chunk", [0, CHUNK])
@pytest.mark.parametrize(
    "cache", ["paged", "indexed pages", "padded pages", "indexed", "in order", "one length", "full"]
)
@pytest.mark.parametrize("ragged", [False, True])
def test_caches(cpu, fa3, chunk, cache, ragged):
    q, k, v = cpu.qkv(3, 30, 64, 4, 2)
    seqlens_q = cpu.index([30, 0, 1] if ragged else [30] * 3)
    seqlens_k = cpu.index({"one length": [41] * 3, "full": [64] * 3}.get(cache, [41, 7, 64]))
    caches, arguments = (k, v), {"cache_seqlens": {"one length": 41, "full": None}.get(cache, seqlens_k)}
    if cache == "paged":
        *caches, arguments["page_table"] = layouts.paginate(k, v, seqlens_k, 16)
    elif cache == "indexed pages":
        *caches, table = layouts.paginate(k, v, seqlens_k, 16)
        arguments |= {"page_table": table[[1, 1, 2, 0]], "cache_batch_idx": cpu.index([3, 0, 2])}
    elif cache == "padded pages":
        pads = cpu.index([20, 3, 0])
        *caches, table = layouts.paginate(k, v, seqlens_k, 16, leftpad=pads)
        arguments = {"page_table": table.flip(0), "cache_batch_idx": cpu.index([2, 1, 0])}
        arguments |= {"cache_seqlens": seqlens_k + pads, "cache_leftpad": pads}
    elif cache == "indexed":
        caches, arguments["cache_batch_idx"] = (k.flip(0), v.flip(0)), cpu.index([2, 1, 0])
    if ragged:
        arguments |= {"cu_seqlens_q": layouts.cumulative(seqlens_q), "max_seqlen_q": 30}
    options = SCORES | {"window_size": (30, 2)} | descales(cpu, 3, 2)
    tokens = (layouts.pack(q, seqlens_q) if ragged else q.clone()).requires_grad_()
    out, lse, _, _ = fa3.flash_attn_with_kvcache(
        tokens, *caches, attention_chunk=chunk, return_softmax_lse=True, **arguments, **options
    )
    assert not out.requires_grad
    results = layouts.unpack(out, lse, q, seqlens_q) if ragged else (out, lse)
    options |= {"seqused_q": seqlens_q, "seqused_k": seqlens_k, **chunk_mask(chunk, seqlens_q, seqlens_k)}
    verify_result(cpu, *results, q, k, v, **options)


@pytest.mark.parametrize("private", [False, True])
def test_a_ragged_step_of_mla(cpu, fa3, private):
    (q, k, v), qv = cpu.qkv(2, 3, 40, 4, 1, 16, 32), cpu.randn(2, 3, 4, 32)
    new, ends = cpu.index([3, 1]), cpu.index([40, 20])
    fresh = layouts.live_tokens(k, ends) & ~layouts.live_tokens(k, ends - new)
    tensors = (layouts.pack(q, new), *(x.masked_fill(fresh[..., None, None], math.nan) for x in (k, v)))
    tensors += (k[fresh], v[fresh], layouts.pack(qv, new))
    options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new"), layouts.cumulative(new))
    options |= {"causal": True, "attention_chunk": CHUNK, "sm_margin": 8}
    if private:
        out, lse, _, _ = fa3._flash_attn_forward(*tensors, seqused_k=ends - new, seqlens_rotary=new, **options)
    else:
        out, lse, _, _ = fa3.flash_attn_with_kvcache(
            *tensors, cache_seqlens=ends - new, rotary_seqlens=new, return_softmax_lse=True, **options
        )
    expected = {"seqused_q": new, "seqused_k": ends, "qv": qv, "causal": True, **chunk_mask(CHUNK, new, ends)}
    verify_result(cpu, *layouts.unpack(out, lse, q, new), q, k, v, **expected)
    assert cpu.calls[-1].sm_margin == 8


def test_the_private_forward_pass_on_pages_as_megatron_calls_it(cpu, fa3):
    (q, k, v), used = cpu.qkv(2, 3, 40), cpu.index([40, 20])
    *pools, table = layouts.paginate(k, v, used, 16)
    lengths = {"cu_seqlens_q": cpu.index([0, 3, 6]), "seqused_k": used, "max_seqlen_q": 3, "max_seqlen_k": 40}
    out, lse, *_ = fa3._flash_attn_forward(q.flatten(0, 1), *pools, page_table=table, causal=True, **lengths)
    verify_result(cpu, *padded(out, lse, 2), q, k, v, causal=True, seqused_k=used)


@pytest.mark.parametrize("varlen", [False, True])
def test_the_private_passes_train(cpu, fa3, varlen):
    used = {"seqused_q": cpu.index([30, 11]), "seqused_k": cpu.index([17, 45])}
    ends = (cpu.index([0, 30, 60]), cpu.index([0, 50, 100])) if varlen else (None, None)
    lengths = (*used.values(), *((30, 50) if varlen else (None, None)))

    class Attend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            options = {"causal": True, "window_size_left": 9, **SCORES}
            with torch.autocast("cpu", torch.float16):  # which must not apply
                out, lse, *_ = fa3._flash_attn_forward(q, k, v, *[None] * 4, *ends, None, *lengths, **options)
            ctx.save_for_backward(q, k, v, out, lse)
            return out, lse

        @staticmethod
        def backward(ctx, dout, _):
            gradients = [torch.empty_like(x) for x in ctx.saved_tensors[:3]]
            fa3._flash_attn_backward(dout, *ctx.saved_tensors, *ends, *lengths, *gradients, 0.2, True, 9, -1, 3.0)
            return tuple(gradients)

    def attend(q, k, v, **_):
        return padded(*Attend.apply(*(x.flatten(0, 1) for x in (q, k, v))), 2) if varlen else Attend.apply(q, k, v)

    verify(cpu, *cpu.qkv(2, 30, 50, 4, 2), attend, causal=True, window_size=(9, -1), **SCORES, **used)


@pytest.mark.parametrize("fills", [False, True])
def test_combine(cpu, fa3, fills):
    q, k, v = cpu.qkv(2, 5, 40, 3)
    parts = [reference.attention(q, k[:, at], v[:, at], torch.float32) for at in (slice(15), slice(15, None))]
    partial = torch.stack([part.out for part in parts]), torch.stack([part.lse.mT for part in parts])
    into = torch.empty_like(q) if fills else None
    out, lse = fa3.flash_attn_combine(*partial, into, torch.bfloat16)
    assert out is into or not fills
    verify_result(cpu, out, lse.mT, q, k, v)
    with pytest.raises(ValueError, match=r"^lse_partial must have shape \(2, 2, 5, 3\)"):
        fa3.flash_attn_combine(partial[0], partial[1].mT)


def test_combine_takes_more_parts_than_one_merge(cpu, fa3):
    q, k, v = cpu.qkv(1, 2, 133, 1, d=8)
    parts = [reference.attention(q, k[:, n : n + 1], v[:, n : n + 1], torch.float32) for n in range(133)]
    partial = torch.stack([part.out for part in parts]), torch.stack([part.lse.mT for part in parts])
    out, lse = fa3.flash_attn_combine(*partial, out_dtype=torch.bfloat16)
    verify_result(cpu, out, lse.mT, q, k, v)


INDEX = torch.zeros(1, dtype=torch.int32)
TABLE = torch.ones(8, 4, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("qv", {"qv": torch.zeros(1, 1, 2, 32, dtype=torch.bfloat16)}),
        ("sm_margin", {"sm_margin": -8}),
        ("cu_seqlens_k_new", {"cu_seqlens_k_new": INDEX}),
        ("rotary_seqlens", {"rotary_seqlens": INDEX + 8, "rotary_cos": TABLE, "rotary_sin": TABLE}),
        ("cache_leftpad", {"page_table": INDEX[None], "cache_leftpad": INDEX + 4}),
        ("block_table", {"page_table": INDEX[None], "cache_batch_idx": INDEX + 1}),
        ("attention_chunk", {"attention_chunk": -1}),
        ("cache_seqlens", {"attention_chunk": 4, "cache_seqlens": INDEX.expand(2)}),
        ("cache_seqlens", {"cache_seqlens": 9}),
    ],
)
def test_a_refusal_names_its_argument_and_leaves_the_cache_alone(cpu, fa3, name, arguments):
    q, k_cache, v_cache = cpu.qkv(1, 1, 8)
    before = k_cache.clone()
    with pytest.raises(ValueError, match=f"^{name} must"):
        fa3.flash_attn_with_kvcache(q, k_cache, v_cache, **{"k": q, "v": q, "cache_seqlens": 3, **arguments})
    assert same_bits(k_cache, before)


def test_the_other_functions_refuse_too(cpu, fa3):
    q, ends = cpu.randn(1, 4, 5, 8), cpu.index([0, 4])
    varlen, cache = (q[0], q[0], q[0], ends, ends, 4, 4), torch.zeros_like(q)
    for name, call in [
        ("qv", lambda: fa3.flash_attn_func(q, q, q, qv=q[0])),
        ("qv", lambda: fa3.flash_attn_varlen_func(*varlen, qv=q)),
        ("sm_margin", lambda: fa3.flash_attn_varlen_func(*varlen, sm_margin=-1)),
        ("seqused_k", lambda: fa3.flash_attn_varlen_func(*varlen, None, ends, attention_chunk=2)),
        ("num_heads_q", lambda: fa3.flash_attn_qkvpacked_func(q, num_heads_q=2)),
        ("sm_margin", lambda: fa3.flash_attn_qkvpacked_func(q, num_heads_q=3, sm_margin=-1)),
        ("leftpad_k", lambda: fa3._flash_attn_forward(*varlen[:3], cu_seqlens_k=ends, leftpad_k=INDEX)),
        ("out", lambda: fa3._flash_attn_forward(q, cache, cache, q, q, None, q[:, :2], seqused_k=INDEX)),
        ("sm_margin", lambda: fa3._flash_attn_backward(q, q, q, q, q, q, sm_margin=-1)),
    ]:
        with pytest.raises(ValueError, match=f"^{name} must"):
            call()
    assert not cache.any()
