"""Signatures, loose types, and errors that name the argument."""

import inspect

import numpy as np
import pytest
import torch

import flash_ck
import flash_ck.backends

TAIL = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
POSITIONAL = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_kvpacked_func": f"q kv {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {TAIL}",
    "flash_attn_varlen_func": f"q k v {LENGTHS} {TAIL} block_table",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS} {TAIL}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "flash_attn_with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
    "cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
    "return_softmax_lse",
    "unified_attention": "q k v out cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k softmax_scale causal window_size "
    "block_table softcap q_descale k_descale v_descale",
    "flash_attn_combine": "out_partial lse_partial",
}


@pytest.mark.parametrize("name", POSITIONAL)
def test_positional_parameters_are_those_that_clients_pass(name):
    parameters = inspect.signature(getattr(flash_ck, name)).parameters.values()
    assert [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY] == POSITIONAL[name].split()


def zeros(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def fp32(*shape):
    return zeros(*shape, dtype=torch.float32)


def fp8(*shape):
    return zeros(*shape, dtype=torch.float8_e4m3fn)


LENGTH_ARGUMENTS = {"cu_seqlens_q": ints(0, 1, 3), "max_seqlen_q": 2, "max_seqlen_k": 5}
POOL, TOKENS = zeros(2, 8, 2, 16), zeros(4, 4, 16)
GOOD = {
    "flash_attn_func": {"q": zeros(2, 3, 4, 16), "k": zeros(2, 5, 2, 16), "v": zeros(2, 5, 2, 16)},
    "flash_attn_qkvpacked_func": {"qkv": zeros(2, 3, 3, 4, 16)},
    "flash_attn_varlen_func": {
        **{"q": zeros(3, 4, 16), "k": zeros(5, 2, 16), "v": zeros(5, 2, 16), "cu_seqlens_k": ints(0, 2, 5)},
        **LENGTH_ARGUMENTS,
    },
    "flash_attn_with_kvcache": {
        **{"q": zeros(2, 1, 4, 16), "k_cache": POOL, "v_cache": POOL, "cache_seqlens": 2},
        **{"k": zeros(2, 1, 2, 16), "v": zeros(2, 1, 2, 16), "rotary_cos": zeros(8, 8), "rotary_sin": zeros(8, 8)},
    },
    "unified_attention": {
        **{"q": zeros(3, 4, 16), "k": POOL, "v": POOL, "out": None, "seqused_k": ints(4, 5), "softmax_scale": 1.0},
        **{"causal": True, "window_size": (-1, -1), "block_table": ints([0], [1]), **LENGTH_ARGUMENTS},
    },
    "flash_attn_combine": {"out_partial": fp32(2, 1, 3, 4, 16), "lse_partial": fp32(2, 1, 4, 3)},
}
# The error must begin with the first name of each case.
BAD = {
    "flash_attn_func": [
        {"q": None},
        {"q": zeros(3, 4, 16)},
        {"q": zeros(2, 3, 4, 16, dtype=torch.int32)},
        {"q": zeros(2, 3, 4, 577)},
        {"q": zeros(2, 3, 4, 0)},
        {"q": zeros(2, 3, 3, 16)},
        {"q": zeros(1, 1, 4, 16).expand(2, 2**30, 4, 16)},
        {"q": zeros(1, 1, 2, 1).expand(2**30, 1, 2, 1), **dict.fromkeys("kv", zeros(2**30, 0, 1, 1))},
        {"k": zeros(2, 5, 2, 8)},
        {"k": zeros(1, 5, 2, 16), "v": zeros(1, 5, 2, 16)},
        {"k": zeros(2, 5, 2, 16, dtype=torch.float16)},
        {"k": zeros(2, 5, 2, 16, device="meta")},
        {"k": zeros(2, 5, 2, 16), "q": fp8(2, 3, 4, 16)},
        {"v": zeros(2, 4, 2, 16)},
        {"v": zeros(2, 5, 2, 513)},
        {"v": fp8(2, 5, 2, 16)},
        {"dropout_p": 1.0},
        {"dropout_p": -0.1},
        {"dropout_p": "0.1"},
        {"dropout_p": 0.1, "k": fp8(2, 5, 2, 16), "v": fp8(2, 5, 2, 16)},
        {"dropout_p": 0.1, "num_splits": 2},
        {"softmax_scale": float("nan")},
        {"softmax_scale": torch.ones((), requires_grad=True)},
        {"softmax_scale": 1e300},
        {"softmax_scale": -3e38},
        {"softcap": float("inf")},
        {"window_size": 3},
        {"window_size": (1, 2, 3)},
        {"window_size": (1.5, 0)},
        {"diagonal": "top_right"},
        {"diagonal": 2**30 + 1},
        {"diagonal": None},
        {"alibi_slopes": zeros(4)},
        {"alibi_slopes": fp32(3, 4)},
        {"seqused_q": ints(1)},
        {"seqused_k": [1, 2]},
        {"seqused_k": fp32(2)},
        {"bias": zeros(3, 4)},
        {"bias": zeros(1, 2, 4, 3, 5)},
        {"bias": zeros(3, 5, dtype=torch.bool)},
        {"attn_mask": zeros(3, 5)},
        {"learnable_sink": fp32(2)},
        {"k_descale": fp32(2, 4)},
        {"v_descale": zeros(2, 2)},
        {"v_descale": 1e300},
        {"num_splits": 129},
        {"num_splits": -1},
        {"q": zeros(2, 3, 4, 16), **dict.fromkeys("kv", zeros(1, 1, 2, 16).expand(2, 2**30, 2, 16))},
    ],
    "flash_attn_qkvpacked_func": [{"qkv": zeros(2, 3, 2, 4, 16)}, {"qkv": zeros(2, 3, 4, 16)}],
    "flash_attn_varlen_func": [
        {"q": zeros(1, 3, 4, 16)},
        {"cu_seqlens_q": ints()},
        {"cu_seqlens_q": zeros(3, dtype=torch.int32, device="meta")},
        {"cu_seqlens_k": ints(0, 5)},
        {"cu_seqlens_k": None},
        {"max_seqlen_q": None},
        {"max_seqlen_k": -1},
        {"bias": zeros(4, 3, 4)},
        {"k": zeros(5, 2, 16), "block_table": ints([0], [1])},
        {"dropout_p": 0.1, "k": POOL, "v": POOL, "block_table": ints([0], [1])},
    ],
    "flash_attn_with_kvcache": [
        {"k_cache": zeros(1, 8, 2, 16), "v_cache": zeros(1, 8, 2, 16)},
        {"v_cache": zeros(2, 7, 2, 16)},
        {"v_cache": POOL[:1].expand(2, 8, 2, 16)},
        {"k": None},
        {"k": zeros(2, 1, 4, 16)},
        {"v": zeros(2, 2, 2, 16)},
        {"cache_seqlens": None},
        {"cache_seqlens": 8},
        {"cache_seqlens": ints(1, 2, 3)},
        {"cache_batch_idx": ints(0, 1), "block_table": ints([0], [1])},
        {"cache_leftpad": ints(0)},
        {"block_table": ints([0])},
        {"rotary_cos": zeros(8, 8), "k": None, "v": None},
        {"rotary_cos": zeros(7, 8), "rotary_sin": zeros(7, 8)},
        {"rotary_cos": zeros(8, 16), "rotary_sin": zeros(8, 16)},
        {"rotary_cos": fp32(8, 8)},
        {"rotary_sin": None},
    ],
    "unified_attention": [
        {"out": zeros(3, 4, 8)},
        {"out": fp32(3, 4, 16)},
        {"out": GOOD["unified_attention"]["q"]},
        {"out": TOKENS[1:], "q": TOKENS[:3]},
        {"out": POOL.view(8, 4, 16)[5:]},
        {"out": zeros(4, 16).expand(3, 4, 16)},
        {"seqused_k": None},
        {"block_table": None},
        {"sinks": fp32(3)},
    ],
    "flash_attn_combine": [
        {"out_partial": fp32(1, 3, 4, 16)},
        {"out_partial": fp32(129, 1, 3, 4, 16)},
        {"lse_partial": fp32(2, 1, 3, 4)},
        {"lse_partial": zeros(2, 1, 4, 3)},
    ],
}


@pytest.mark.parametrize("function", GOOD)
def test_the_unchanged_arguments_are_good(function):
    assert not getattr(flash_ck, function)(**GOOD[function])[0].any()


@pytest.mark.parametrize(
    ("function", "changes"),
    [pytest.param(function, case, id=f"{function}-{'-'.join(case)}") for function in BAD for case in BAD[function]],
)
def test_bad_argument_is_refused_before_any_backend_runs(function, changes, monkeypatch):
    """The error names it, and says what is accepted and what was given."""
    monkeypatch.setattr(flash_ck.backends, "select", lambda _: pytest.fail("the call reached a backend"))
    complaint = "(must|need).*(got|but) |must be None with|must not share"  # the last two are clashes of arguments
    with pytest.raises((TypeError, ValueError), match=rf"^{next(iter(changes))}\b.*({complaint})"):
        getattr(flash_ck, function)(**{**GOOD[function], **changes})


def test_error_says_what_is_accepted_and_what_was_given():
    with pytest.raises(TypeError, match=r"^alibi_slopes must have dtype torch.float32, got torch.bfloat16$"):
        flash_ck.flash_attn_func(**GOOD["flash_attn_func"], alibi_slopes=zeros(4))


@pytest.mark.parametrize(
    "loose",
    [
        {"window_size": torch.tensor([2, 1])},
        {"window_size": [np.int64(2), torch.tensor(1)]},
        {"softmax_scale": np.float32(0.25), "dropout_p": 0, "softcap": None},
        {"softmax_scale": torch.tensor(0.25), "softcap": -1.0, "causal": 0},
    ],
    ids=str,
)
def test_loose_types(loose):
    qkv = torch.randn(3, 1, 6, 2, 16)
    strict = {"window_size": (2, 1)}
    assert torch.equal(flash_ck.flash_attn_func(*qkv, **{**strict, **loose}), flash_ck.flash_attn_func(*qkv, **strict))


def test_unknown_cpu_backend(monkeypatch):
    monkeypatch.setenv("FLASH_CK_CPU_BACKEND", "gfx942")
    with pytest.raises(ValueError, match="FLASH_CK_CPU_BACKEND"):
        flash_ck.flash_attn_func(**GOOD["flash_attn_func"])


@pytest.mark.parametrize("cause", ["block_table", "float8_e4m3fn", "k_descale", "diagonal"])
def test_forward_only_features_refuse_a_backward_pass(cause):
    changes = {
        "block_table": {"k": POOL, "v": POOL, "block_table": ints([0], [1])},
        "float8_e4m3fn": dict.fromkeys("kv", fp8(5, 2, 16)),
        "k_descale": {"k_descale": 2.0},
        "diagonal": {"diagonal": 2**25, "alibi_slopes": fp32(4)},
    }[cause]
    arguments = {**GOOD["flash_attn_varlen_func"], "q": zeros(3, 4, 16).requires_grad_(), **changes}
    with pytest.raises(ValueError, match=f"no backward pass.*{cause}"):
        flash_ck.flash_attn_varlen_func(**arguments).sum().backward()
