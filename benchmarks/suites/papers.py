"""The shapes of FlashAttention's papers: plain, with each feature, and from a cache."""

from dataclasses import replace
from typing import Any

from benchmarks.suites.parts import INSTALLED, Case, Comparison, Suite
from benchmarks.workloads import Workload


def _training(dim: int, length: int, **features: Any) -> Workload:
    """16k tokens a batch and a model width of 2048, as FlashAttention's papers have it."""
    heads = 2048 // dim
    return replace(Workload(16384 // length, length, length, heads, heads, dim, dim), **features)


def _decode(batch: int, keys: int, heads: int, kv_heads: int, dim: int) -> Case:
    work = Workload(batch, 1, keys, heads, kv_heads, dim, dim, layout="decode")
    contenders = ["ck", "paged", *(["ragged"] if batch > 1 else []), "fp8", "cudnn", "fa2", "flash_attn"]
    return Case(f"decode-{batch}x{keys >> 10}k-d{dim}", work, contenders, ["fwd"])


_BEST = ("cudnn", "fa4", "fa2", "fa2_op", *INSTALLED)

DENSE = Suite(
    cases=[
        Case(
            f"d{dim}-{length >> 10}k-{'causal' if causal else 'full'}",
            _training(dim, length, causal=causal),
            ["ck", "portable", "cudnn", "fa2", "fa4", *INSTALLED],
        )
        for dim in (64, 128, 256)
        for causal in (False, True)
        for length in (1024, 4096, 16384)
    ],
    comparisons=[
        Comparison("d64 and d128", "d64|d128", "ck", ["cudnn"]),
        Comparison("d64 and d128", "d64|d128", "portable", ["fa2"]),
        Comparison("all shapes", "", "ck", _BEST),
        Comparison("worst shape", "", "ck", _BEST, worst=True),
        Comparison("all shapes", "", "portable", ["fa2"]),
        Comparison("all shapes", "", "ck", ["portable"]),
        *(Comparison("all shapes", "", "ck", [peer]) for peer in ("fa2", *INSTALLED)),
        Comparison("worst shape", "", "ck", ["fa2"], metric="memory", worst=True),
    ],
)

INFERENCE = Suite(
    cases=[
        _decode(1, 131072, 32, 8, 128),
        _decode(1, 8192, 32, 8, 128),
        _decode(16, 8192, 32, 8, 128),
        _decode(128, 2048, 32, 8, 128),
        _decode(64, 4096, 64, 8, 64),
        Case(
            "mixed",
            Workload(64, 2048, 4096, 32, 8, 128, 128, layout="mixed", causal=True, page_size=16),
            ["ck", "apart"],
            ["fwd"],
        ),
        Case("prefill-full", _training(128, 16384), ["ck", "fp8"], ["fwd"]),
        Case("prefill-causal", _training(128, 16384, causal=True), ["ck", "fp8"], ["fwd"]),
    ],
    comparisons=[
        Comparison("decode, worst", "decode", "ck", ["cudnn"], worst=True),
        Comparison("decode", "decode", "ck", ["fa2", "flash_attn"]),
        Comparison("pages of 16, worst", "decode", "paged", ["ck"], worst=True),
        Comparison("ragged, worst", "decode", "ragged", ["ck"], worst=True),
        Comparison("prefill with 63 decodes", "mixed", "ck", ["apart"], metric="time"),
        Comparison("fp8 cache", "decode", "fp8", ["ck"]),
        Comparison("fp8 prefill", "prefill", "fp8", ["ck"]),
    ],
)

_CAUSAL = _training(128, 4096, causal=True)

BIAS = Suite(
    cases=[
        Case("bias-fixed", _training(128, 4096, bias="fixed"), ["ck", "cudnn", "efficient"]),
        Case("bias-trained", _training(128, 4096, bias="trained"), ["ck", "efficient"]),
        Case("alibi-mod", replace(_CAUSAL, alibi=True), ["score_mod", "ck", "flex"]),
    ],
    comparisons=[
        Comparison("fixed bias", "fixed", "ck", ["cudnn"]),
        Comparison("trained bias", "trained", "ck", ["efficient"]),
        Comparison("ALiBi as a score_mod", "alibi", "score_mod", ["flex"]),
    ],
)

FEATURES = Suite(
    cases=[
        Case("gqa", _training(128, 8192, causal=True, heads=32, kv_heads=8), ["ck", "cudnn", "fa2", "fa4", *INSTALLED]),
        Case(
            "varlen", _training(128, 8192, causal=True, layout="varlen", batch=4), ["ck", "fa2_op", "fa4", *INSTALLED]
        ),
        Case("window", replace(_CAUSAL, window=1024), ["ck", "fa2_op", "fa4", *INSTALLED]),
        Case("dropout", replace(_CAUSAL, dropout=0.1), ["ck", "cudnn", "fa2", *INSTALLED]),
        # ROCm's flash_attn would take a softcap and ignore it.
        Case("softcap", replace(_CAUSAL, softcap=30.0), ["ck", "fa4"]),
        Case("alibi", replace(_CAUSAL, alibi=True), ["ck", "flex", *INSTALLED]),
        Case("d96", replace(_CAUSAL, head_dim=96, value_dim=96), ["ck", "cudnn", "fa2", "fa4", *INSTALLED]),
        Case("d192-128", replace(_CAUSAL, head_dim=192), ["ck", "cudnn", "fa4", "aiter"]),
        Case("deterministic", _CAUSAL, ["deterministic", "ck"], ["bwd"]),
        # As many tokens in both, so that equal peaks mean equal memory a token.
        Case("flatness", _training(128, 16384, causal=True, batch=10, heads=4, kv_heads=4), ["160k", "ck"]),
    ],
    comparisons=[
        Comparison("GQA 32/8, 8k", "gqa", "ck", _BEST),
        Comparison("varlen, 16 to 8k", "varlen", "ck", _BEST),
        Comparison("window 1024", "window", "ck", _BEST),
        Comparison("dropout 0.1", "dropout", "ck", _BEST),
        Comparison("softcap 30", "softcap", "ck", ["fa4"]),
        Comparison("ALiBi", "alibi", "ck", ["flex", *INSTALLED]),
        Comparison("d96", "d96", "ck", _BEST),
        Comparison("d192, dv 128", "d192", "ck", _BEST),
        Comparison("all that FA2 has", "", "ck", ["fa2", "fa2_op"]),
        Comparison("deterministic", "deterministic", "deterministic", ["ck"]),
        Comparison("160k against 16k", "flatness", "160k", ["ck"]),
        Comparison("160k against 16k", "flatness", "160k", ["ck"], metric="memory"),
    ],
)
