"""What is measured, and the ratios that the library aims for on an H100."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from benchmarks.workloads import Workload

DIRECTIONS = ("fwd", "bwd")


@dataclass(frozen=True)
class Case:
    name: str
    workload: Workload
    contenders: Sequence[str]
    directions: Sequence[str] = DIRECTIONS


@dataclass(frozen=True)
class Goal:
    """`subject` over the best of `baselines`, in the cases whose names match.

    A speed is work per second, and its goal a floor. The goal of a time or a peak memory is a ceiling.
    """

    title: str
    cases: str  # a regular expression
    subject: str
    baselines: Sequence[str]
    fwd: float | None = None
    bwd: float | None = None
    metric: Literal["speed", "time", "memory"] = "speed"
    worst: bool = False  # of the cases, rather than their geometric mean


@dataclass(frozen=True)
class Suite:
    cases: Sequence[Case]
    goals: Sequence[Goal]


def _training(dim: int, length: int, **features: Any) -> Workload:
    """16k tokens a batch and a model width of 2048, as FlashAttention's papers have it."""
    heads = 2048 // dim
    return replace(Workload(16384 // length, length, length, heads, heads, dim, dim), **features)


def _decode(batch: int, keys: int, heads: int, kv_heads: int, dim: int) -> Case:
    work = Workload(batch, 1, keys, heads, kv_heads, dim, dim, layout="decode")
    contenders = ["ck", "paged", *(["ragged"] if batch > 1 else []), "fp8", "cudnn", "fa2"]
    return Case(f"decode-{batch}x{keys >> 10}k-d{dim}", work, contenders, ["fwd"])


_BEST = ("cudnn", "fa4")

_DENSE = Suite(
    cases=[
        Case(
            f"d{dim}-{length >> 10}k-{'causal' if causal else 'full'}",
            _training(dim, length, causal=causal),
            ["ck", "portable", "cudnn", "fa2", "fa4", "flash_attn"],
        )
        for dim in (64, 128, 256)
        for causal in (False, True)
        for length in (1024, 4096, 16384)
    ],
    goals=[
        Goal("d64 and d128", "d64|d128", "ck", ["cudnn"], fwd=0.95, bwd=0.9),
        Goal("d64 and d128", "d64|d128", "portable", ["fa2"], fwd=0.85, bwd=0.75),
        Goal("all shapes", "", "ck", _BEST, fwd=1.03, bwd=1.0),
        Goal("worst shape", "", "ck", _BEST, fwd=0.92, bwd=0.9, worst=True),
        Goal("all shapes", "", "portable", ["fa2"], fwd=1.0, bwd=0.9),
        Goal("all shapes", "", "ck", ["fa2", "flash_attn"]),
        Goal("worst shape", "", "ck", ["fa2"], fwd=1.05, bwd=1.05, metric="memory", worst=True),
    ],
)

_INFERENCE = Suite(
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
    goals=[
        Goal("decode, worst", "decode", "ck", ["cudnn"], fwd=0.95, worst=True),
        Goal("decode", "decode", "ck", ["fa2"]),
        Goal("pages of 16, worst", "decode", "paged", ["ck"], fwd=0.9, worst=True),
        Goal("ragged, worst", "decode", "ragged", ["ck"], fwd=0.85, worst=True),
        Goal("prefill with 63 decodes", "mixed", "ck", ["apart"], fwd=1.1, metric="time"),
        Goal("fp8 cache", "decode", "fp8", ["ck"], fwd=1.6),
        Goal("fp8 prefill", "prefill", "fp8", ["ck"], fwd=1.15),
    ],
)

_CAUSAL = _training(128, 4096, causal=True)

_BIAS = Suite(
    cases=[
        Case("bias-fixed", _training(128, 4096, bias="fixed"), ["ck", "cudnn", "efficient"]),
        Case("bias-trained", _training(128, 4096, bias="trained"), ["ck", "efficient"]),
        Case("alibi-mod", replace(_CAUSAL, alibi=True), ["score_mod", "ck", "flex"]),
    ],
    goals=[
        Goal("fixed bias", "fixed", "ck", ["cudnn"], fwd=1.2, bwd=1.2),
        Goal("trained bias", "trained", "ck", ["efficient"], fwd=1.5, bwd=1.5),
        Goal("ALiBi as a score_mod", "alibi", "score_mod", ["flex"], fwd=1.3, bwd=1.3),
    ],
)

_FEATURES = Suite(
    cases=[
        Case("gqa", _training(128, 8192, causal=True, heads=32, kv_heads=8), ["ck", "cudnn", "fa2", "fa4"]),
        Case("varlen", _training(128, 8192, causal=True, layout="varlen", batch=4), ["ck", "fa2_op", "fa4"]),
        Case("window", replace(_CAUSAL, window=1024), ["ck", "fa2_op", "fa4"]),
        Case("dropout", replace(_CAUSAL, dropout=0.1), ["ck", "cudnn", "fa2"]),
        Case("softcap", replace(_CAUSAL, softcap=30.0), ["ck", "fa4"]),
        Case("alibi", replace(_CAUSAL, alibi=True), ["ck", "flex"]),
        Case("d96", replace(_CAUSAL, head_dim=96, value_dim=96), ["ck", "cudnn", "fa2", "fa4"]),
        Case("d192-128", replace(_CAUSAL, head_dim=192), ["ck", "cudnn", "fa4"]),
        Case("deterministic", _CAUSAL, ["deterministic", "ck"], ["bwd"]),
        # As many tokens in both, so that equal peaks mean equal memory a token.
        Case("flatness", _training(128, 16384, causal=True, batch=10, heads=4, kv_heads=4), ["160k", "ck"]),
    ],
    goals=[
        Goal("GQA 32/8, 8k", "gqa", "ck", _BEST, fwd=1.0, bwd=0.97),
        Goal("varlen, 16 to 8k", "varlen", "ck", ["fa4"], fwd=1.0, bwd=0.97),
        Goal("window 1024", "window", "ck", ["fa4"], fwd=1.05, bwd=1.0),
        Goal("dropout 0.1", "dropout", "ck", ["cudnn"], fwd=1.4, bwd=1.05),
        Goal("softcap 30", "softcap", "ck", ["fa4"], fwd=1.5, bwd=1.15),
        Goal("ALiBi", "alibi", "ck", ["flex"], fwd=1.6, bwd=1.3),
        Goal("d96", "d96", "ck", _BEST, fwd=0.95, bwd=0.9),
        Goal("d192, dv 128", "d192", "ck", _BEST, fwd=0.95, bwd=0.9),
        Goal("all that FA2 has", "", "ck", ["fa2", "fa2_op"]),
        Goal("deterministic", "deterministic", "deterministic", ["ck"], bwd=0.7),
        Goal("160k against 16k", "flatness", "160k", ["ck"]),
        Goal("160k against 16k", "flatness", "160k", ["ck"], metric="memory"),
    ],
)

SUITES = {"dense": _DENSE, "inference": _INFERENCE, "bias": _BIAS, "features": _FEATURES}
