"""Who is timed: flash_ck in its variants, and the peers. Each binds a workload's inputs to a call of no arguments."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import flash_ck
from benchmarks.masks import Pattern
from benchmarks.workloads import Inputs, Workload
from flash_ck.integrations import flash_mla

Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Contender:
    bind: Callable[[Workload, Inputs], Call]
    ours: bool = False
    changes: Mapping[str, Any] = field(default_factory=dict)  # to the case's workload
    context: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    attends: bool = True  # or its result is not one to compare: it only moves as many bytes, or is a tangent
    heads_first: bool = False  # its output is (batch, heads, tokens, dim)
    traces: bool = False  # it traces Python on first use, which is not for threads to do at once
    slow_start: bool = False  # it compiles for many seconds a case, so --quick leaves it out


def _flash_call(dense: Any, varlen: Any, work: Workload, x: Inputs, **options: Any) -> Any:
    """A call in flash_attn's manner, which is ours, aiter's and FlashAttention-4's too."""
    options["causal"] = work.causal
    if work.window:
        options["window_size"] = (work.window, 0)
    features = {"dropout_p": work.dropout or None, "softcap": work.softcap or None, "bias": x.bias}
    features |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), x.descale)
    options = {name: value for name, value in (features | options).items() if value is not None}
    if work.layout != "varlen":
        return partial(dense, x.q, x.k, x.v, **options)
    lengths = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), x.cu_seqlens)
    return partial(varlen, x.q, x.k, x.v, **lengths, max_seqlen_q=work.queries, max_seqlen_k=work.keys, **options)


def _train(work: Workload, x: Inputs, **options: Any) -> Call:
    mods = {"mask_mod": x.pattern and x.pattern.mask_mod, "score_mod": _table_mod(work, x)}
    options = {"alibi_slopes": x.slopes, "attn_mask": x.mask} | mods | options
    return _flash_call(flash_ck.flash_attn_func, flash_ck.flash_attn_varlen_func, work, x, **options)


def _unified(work: Workload, x: Inputs, first: int, end: int, out: Tensor) -> Call:
    """Sequences `first` to `end` of a mixed batch."""
    assert x.block_table is not None
    cu_seqlens = x.cu_seqlens[first : end + 1]
    tokens = slice(int(cu_seqlens[0]), int(cu_seqlens[-1]))
    longest_q, longest_k = map(max, zip(*work.sequences()[first:end], strict=True))
    return partial(
        flash_ck.unified_attention,
        *(x.q[tokens], x.k, x.v, out[tokens]),
        cu_seqlens_q=cu_seqlens - cu_seqlens[0],
        max_seqlen_q=longest_q,
        seqused_k=x.key_lengths[first:end],
        max_seqlen_k=longest_k,
        softmax_scale=work.head_dim**-0.5,
        causal=True,
        window_size=(-1, -1),
        block_table=x.block_table[first:end],
    )


def _mla_call(module: Any, work: Workload, x: Inputs) -> Call:
    """A call in FlashMLA's manner. Its schedule is made by the first call, and so is not timed."""
    if work.layout == "dense":
        assert x.slots is not None
        arguments = (x.q[0], x.k[0], x.slots.transpose(0, 1), work.head_dim**-0.5)
        return lambda: module.flash_mla_sparse_fwd(*arguments)[0][None]
    cache = (x.k, x.block_table, x.key_lengths, work.value_dim, *module.get_mla_metadata())
    options = {"causal": work.causal, "is_fp8_kvcache": work.fp8, "indices": x.slots}
    return lambda: module.flash_mla_with_kvcache(x.q, *cache, **options)[0]


def _flash_mla(work: Workload, x: Inputs) -> Call:
    """vLLM's build."""
    from vllm.v1.attention.ops import flashmla

    return _mla_call(flashmla, work, x)


def _ck(work: Workload, x: Inputs) -> Call:
    if work.latent:
        return _mla_call(flash_mla, work, x)
    if work.layout == "mixed":
        return _unified(work, x, 0, work.batch, torch.empty_like(x.dout))
    if work.layout == "decode":
        decode: Any = flash_ck.flash_attn_with_kvcache
        cache = {"cache_seqlens": x.key_lengths, "block_table": x.block_table}
        return partial(decode, x.q, x.k, x.v, **cache, k_descale=x.descale, v_descale=x.descale)
    return _train(work, x)


def _apart(work: Workload, x: Inputs) -> Call:
    out = torch.empty_like(x.dout)
    prefill, decodes = _unified(work, x, 0, 1, out), _unified(work, x, 1, work.batch, out)

    def both() -> Tensor:
        prefill()
        decodes()
        return out

    return both


def _jvp(work: Workload, x: Inputs) -> Call:
    primals = (x.q, x.k, x.v)
    tangents = tuple(map(torch.randn_like, primals))
    return lambda: torch.func.jvp(partial(flash_ck.flash_attn_func, causal=work.causal), primals, tangents)[1]


def _vmap(work: Workload, x: Inputs) -> Call:
    """Each batch entry is a sample."""
    attend = torch.vmap(partial(flash_ck.flash_attn_func, causal=work.causal))
    return lambda: attend(x.q.unsqueeze(1), x.k.unsqueeze(1), x.v.unsqueeze(1)).squeeze(1)


@contextlib.contextmanager
def _tf32_allowed() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _alibi_mod(x: Inputs) -> Callable[..., Tensor]:
    slopes = x.slopes
    assert slopes is not None
    return lambda score, batch, head, query, key: score - slopes[head] * torch.abs(query - key)


def _table_mod(work: Workload, x: Inputs) -> Callable[..., Tensor] | None:
    if (table := x.table) is None:
        return None
    keys = work.keys
    return lambda score, batch, head, query, key: score + table[head, query - key + keys]


def _heads_first(x: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    return x.q.transpose(1, 2), x.k.transpose(1, 2), x.v.transpose(1, 2)


def _sdpa(work: Workload, x: Inputs) -> Call:
    return partial(
        torch.nn.functional.scaled_dot_product_attention,
        *_heads_first(x),
        attn_mask=x.mask if x.bias is None else x.bias,
        dropout_p=work.dropout,
        is_causal=work.causal,
        enable_gqa=work.heads != work.kv_heads,
    )


def _fa2_op(work: Workload, x: Inputs) -> Call:
    """SDPA has no way to ask its FlashAttention-2 for varlen or a window, but the op beneath it has."""
    offsets = x.cu_seqlens if work.layout == "varlen" else None
    window = {"window_size_left": work.window, "window_size_right": 0} if work.window else {}
    arguments = (x.q, x.k, x.v, offsets, offsets, work.queries, work.keys, work.dropout, work.causal, False)
    return lambda: torch.ops.aten._flash_attention_forward(*arguments, **window)[0]


def _fa3(work: Workload, x: Inputs) -> Call:
    """vLLM's build, which has only a varlen forward pass."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    if x.q.requires_grad:
        raise NotImplementedError("it has no backward pass")
    q = x.q.flatten(0, -3)
    if work.page_size:
        k, v, keys = x.k, x.v, {"seqused_k": x.key_lengths, "block_table": x.block_table}
    else:
        offsets = torch.nn.functional.pad(x.key_lengths.cumsum(0, dtype=torch.int32), (1, 0))
        k, v, keys = x.k.flatten(0, -3), x.v.flatten(0, -3), {"cu_seqlens_k": offsets}
    band = {"causal": work.causal, "window_size": [work.window, 0] if work.window else None}
    lengths = {"max_seqlen_q": work.queries, "cu_seqlens_q": x.cu_seqlens, "max_seqlen_k": work.keys}
    return lambda: flash_attn_varlen_func(q, k, v, **lengths, **keys, **band, fa_version=3).view_as(x.dout)


def _fa4(work: Workload, x: Inputs) -> Call:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    call = _flash_call(flash_attn_func, flash_attn_varlen_func, work, x)
    return lambda: call()[0]


def _fa4_sparse(work: Workload, x: Inputs) -> Call:
    """Its block-sparse kernels, on the lists that FlexAttention is given."""
    import cutlass  # type: ignore[import-not-found]
    from flash_attn.cute import flash_attn_func, utils
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch

    blocks = _block_mask(work, x)
    by_query, by_key = (
        BlockSparseTensorsTorch(
            *(getattr(blocks, f"{kind}{side}_{part}") for kind in ("", "full_") for part in ("num_blocks", "indices")),
            block_size=blocks.BLOCK_SIZE,
        )
        for side in ("kv", "q")
    )
    shows, tables = _pattern(work, x)

    def mask_mod(batch: Any, head: Any, query: Any, key: Any, lengths: Any, tables: Any) -> Any:
        return utils.scalar_to_ssa(cutlass.Boolean(shows(tables, batch[0], query[0], key[0])), cutlass.Boolean)

    options = {"block_sparse_tensors": by_query, "block_sparse_tensors_bwd": by_key}
    if blocks.kv_num_blocks.any():
        aux = [table.view(torch.uint8) if table.dtype == torch.bool else table for table in tables]
        options |= {"mask_mod": mask_mod, "aux_tensors": aux or None}
    return lambda: flash_attn_func(x.q, x.k, x.v, **options)[0]


def _flash_attn(work: Workload, x: Inputs) -> Call:
    import flash_attn

    function = getattr(flash_attn, "flash_attn_func", None)
    if function is None or function.__module__.startswith("flash_ck"):
        raise ImportError("the module flash_attn is not FlashAttention-2's")
    if work.layout == "decode":
        return partial(flash_attn.flash_attn_with_kvcache, x.q, x.k, x.v, cache_seqlens=x.key_lengths)
    return _flash_call(function, flash_attn.flash_attn_varlen_func, work, x, alibi_slopes=x.slopes)


def _aiter(work: Workload, x: Inputs) -> Call:
    import aiter  # type: ignore[import-not-found]

    # Its default of a deterministic backward pass would turn its assembly off. It trains only if it returns the LSE.
    options = {"deterministic": False, "return_lse": x.q.requires_grad, "alibi_slopes": x.slopes}
    call = _flash_call(aiter.flash_attn_func, aiter.flash_attn_varlen_func, work, x, **options)
    return (lambda: call()[0]) if x.q.requires_grad else call


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    from torch._functorch import config
    from torch.nn.attention.flex_attention import flex_attention

    config.donated_buffer = False  # or a compiled backward pass could run only once
    torch._dynamo.config.recompile_limit = 256  # or the later cases would run uncompiled
    return torch.compile(flex_attention, dynamic=False)


def _pattern(work: Workload, x: Inputs) -> Pattern:
    if x.mask is not None:
        seen = x.mask.expand(-1, -1, work.queries, -1)
        return Pattern(lambda tables, batch, query, key: tables[0][batch, 0, query, key], [seen])
    window = work.window or work.keys
    return x.pattern or Pattern(lambda tables, batch, query, key: (key <= query) & (query - key <= window))


def _block_mask(work: Workload, x: Inputs) -> Any:
    """It is built beforehand, and not timed."""
    from torch.nn.attention.flex_attention import create_block_mask

    if x.mask is None and x.pattern is None and not work.causal:
        return None
    batch = None if x.mask is None else work.batch
    return create_block_mask(_pattern(work, x).mask_mod, batch, None, work.queries, work.keys, x.q.device)


def _flex(work: Workload, x: Inputs) -> Call:
    score_mod = _alibi_mod(x) if work.alibi else _table_mod(work, x)
    if (bias := x.bias) is not None:
        score_mod = lambda score, batch, head, query, key: score + bias[0, head, query, key]  # noqa: E731
    options = {"score_mod": score_mod, "block_mask": _block_mask(work, x), "enable_gqa": work.heads != work.kv_heads}
    if work.table:
        options["kernel_options"] = {"num_stages": 2}  # its default overflows shared memory
    return partial(_compiled_flex(), *_heads_first(x), **options)


def _copy(work: Workload, x: Inputs) -> Call:
    """A forward pass must move four tensors of q's size, and a backward pass eight."""
    source = x.q.new_zeros(4 if x.q.requires_grad else 2, *x.q.shape)
    return partial(torch.empty_like(source).copy_, source)


def _sdpa_backend(backend: SDPBackend) -> Contender:
    return Contender(_sdpa, context=partial(sdpa_kernel, backend), heads_first=True)


def _ck_with(**changes: Any) -> Contender:
    return Contender(_ck, ours=True, changes=changes)


CONTENDERS = {
    "ck": _ck_with(),
    "portable": Contender(_ck, ours=True, context=partial(mock.patch.dict, os.environ, FLASH_CK_PIPELINE="portable")),
    "deterministic": Contender(partial(_train, deterministic=True), ours=True),
    "score_mod": Contender(
        lambda work, x: _train(work, x, alibi_slopes=None, score_mod=_alibi_mod(x)), ours=True, traces=True
    ),
    "mask_mod": Contender(_ck, ours=True, traces=True),
    "block_mask": Contender(
        lambda work, x: _train(work, x, attn_mask=None, mask_mod=None, block_mask=_block_mask(work, x)),
        ours=True,
        traces=True,
    ),
    "tf32": Contender(_ck, ours=True, context=_tf32_allowed),
    "jvp": Contender(_jvp, ours=True, attends=False, traces=True),
    "vmap": Contender(_vmap, ours=True, traces=True),
    "unmasked": _ck_with(mask=None),
    "apart": Contender(_apart, ours=True),
    "paged": _ck_with(page_size=16),
    "ragged": _ck_with(ragged=True),
    "fp8": _ck_with(fp8=True),
    "160k": _ck_with(batch=1, queries=160 << 10, keys=160 << 10),
    "cudnn": _sdpa_backend(SDPBackend.CUDNN_ATTENTION),
    "efficient": _sdpa_backend(SDPBackend.EFFICIENT_ATTENTION),
    "fa2": _sdpa_backend(SDPBackend.FLASH_ATTENTION),  # on ROCm, AOTriton's or CK's
    "fa2_op": Contender(_fa2_op),
    "flash_attn": Contender(_flash_attn),  # on ROCm, CK's
    "aiter": Contender(_aiter, slow_start=True),
    "fa3": Contender(_fa3, slow_start=True),
    "flash_mla": Contender(_flash_mla, slow_start=True),
    "fa4": Contender(_fa4, slow_start=True),
    "fa4_sparse": Contender(_fa4_sparse, slow_start=True),
    "flex": Contender(_flex, heads_first=True, slow_start=True),
    "copy": Contender(_copy, attends=False),
}
