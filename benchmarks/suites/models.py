"""The attention of real models, beside every peer that can compute it."""

import re
from typing import Any

from benchmarks.suites.parts import INSTALLED, Case, Comparison, Suite
from benchmarks.workloads import Workload

PEERS = ("cudnn", "fa2", "fa2_op", "fa3", "fa4", "efficient", "flex", *INSTALLED)

_SHORT = 100  # tokens, under which memory and not arithmetic is the limit


def _peers(work: Workload) -> tuple[str, ...]:
    if work.bias or (work.shortest and work.layout == "dense"):
        return "cudnn", "efficient", "flex"
    if work.layout == "mixed":
        return ("fa3",)
    if work.layout == "decode":
        return "cudnn", "fa2", "fa3", "fa4", "flash_attn"
    if work.layout == "varlen" or work.window:
        return "fa2_op", "fa3", "fa4", *INSTALLED, *["flex"] * (work.layout == "dense")
    return tuple(peer for peer in PEERS if peer != "fa2_op")


def _case(
    name: str, batch: int, length: int | tuple[int, int], heads: int | tuple[int, int], dim: int, **more: Any
) -> Case:
    """A pair of lengths is the queries' and the keys', and a pair of heads too."""
    lengths, head_counts = (x if isinstance(x, tuple) else (x, x) for x in (length, heads))
    work = Workload(batch, *lengths, *head_counts, dim, dim, **more)
    contenders = ["ck", *_peers(work), *["copy"] * (max(lengths) < _SHORT)]
    return Case(name, work, contenders, ["fwd"] if work.layout in ("decode", "mixed") else ["fwd", "bwd"])


def _served(name: str, batch: int, queries: int, prefills: int) -> Case:
    step = {"layout": "mixed", "causal": True, "page_size": 16, "prefills": prefills, "cached": 4096 - queries}
    return _case(name, batch, (queries, 4096), (32, 8), 128, **step)


_TRAINING = [
    _case("vit-b", 256, 197, 12, 64),
    _case("dinov2", 32, 1370, 16, 64),
    _case("siglip", 64, 729, 16, 72),
    _case("clip-text", 1024, 77, 12, 64, causal=True),
    _case("video-temporal", 4096, 16, 16, 64),
    _case("qwen-vl-windows", 512, 64, 16, 80, layout="varlen", shortest=64),
    _case("sd15", 8, 4096, 8, 40),
    _case("sdxl-cross", 8, (4096, 77), 10, 64),
    _case("flux", 1, 4608, 24, 128),
    _case("wan", 1, 32760, 12, 128),
    _case("wan-cross", 1, (32760, 512), 12, 128),
    _case("gpt2", 16, 1024, 12, 64, causal=True),
    _case("llama-512", 1, 512, (32, 8), 128, causal=True),
    _case("llama-2k", 1, 2048, (32, 8), 128, causal=True),
    _case("qwen-4k", 1, 4096, (28, 4), 128, causal=True),
    _case("tp8-8k", 1, 8192, (8, 1), 128, causal=True),
    _case("qwen-next", 1, 8192, (16, 2), 256, causal=True),
    _case("gpt-oss-window", 2, 8192, (64, 8), 64, causal=True, window=128),
    _case("gemma-window", 2, 8192, (16, 8), 256, causal=True, window=1024),
    _case("sft-packed", 64, 600, (32, 8), 128, causal=True, layout="varlen", shortest=32),
    _case("embedding-packed", 1024, 96, 12, 64, layout="varlen", shortest=8),
    _case("swin", 4096, 49, 4, 32, bias="trained"),
    _case("triangle", 256, 256, 4, 32, bias="trained"),
    _case("t5", 32, 512, 12, 64, bias="trained"),
    _case("bert-padded", 64, 512, 12, 64, shortest=64),
]
_INFERENCE = [
    _case("speculative-4", 32, (4, 4096), (32, 8), 128, layout="decode"),
    _case("speculative-16", 8, (16, 8192), (64, 8), 128, layout="decode"),
    _case("chunk-256", 1, (256, 32768), (32, 8), 128, layout="decode"),
    _case("decode-1k", 8, (1, 1024), (32, 8), 128, layout="decode"),
    _case("decode-mha", 32, (1, 2048), 32, 128, layout="decode"),
    _case("decode-mqa", 128, (1, 8192), (64, 1), 64, layout="decode"),
    _case("decode-d256", 32, (1, 8192), (16, 2), 256, layout="decode"),
    _served("paged-decode", 64, queries=1, prefills=0),
    _served("paged-prefill", 4, queries=2048, prefills=4),
    _served("paged-mixed", 64, queries=2048, prefills=1),
]


def _just(cases: list[Case]) -> str:
    return f"^({'|'.join(re.escape(case.name) for case in cases)})$"


MODELS = Suite(
    cases=_TRAINING + _INFERENCE,
    comparisons=[
        Comparison("training", _just(_TRAINING), "ck", PEERS),
        Comparison("not short", _just([case for case in _TRAINING if "copy" not in case.contenders]), "ck", PEERS),
        Comparison("training, worst", _just(_TRAINING), "ck", PEERS, worst=True),
        Comparison("short, worst", "", "ck", ["copy"], worst=True),
        Comparison("inference", _just(_INFERENCE), "ck", PEERS),
        Comparison("inference, worst", _just(_INFERENCE), "ck", PEERS, worst=True),
        Comparison("worst shape", "", "ck", ["fa2", "fa2_op"], metric="memory", worst=True),
    ],
)
