"""Head dim 512 beside PyTorch's memory-efficient kernel, and MLA beside FlashMLA."""

from typing import Any

from benchmarks.suites.parts import Case, Comparison, Suite
from benchmarks.workloads import Workload


def _latent(name: str, batch: int, queries: int, keys: int, heads: int, **more: Any) -> Case:
    return Case(
        name, Workload(batch, queries, keys, heads, 1, 576, 512, latent=True, **more), ["ck", "flash_mla"], ["fwd"]
    )


_PAGED = {"layout": "decode", "page_size": 64}

WIDE = Suite(
    cases=[
        Case("d512-vae", Workload(4, 4096, 4096, 1, 1, 512, 512), ["ck", "efficient"]),
        Case("d512-causal", Workload(1, 8192, 8192, 8, 8, 512, 512, causal=True), ["ck", "efficient"]),
        *(
            _latent(f"mla-{heads}x{tokens}", 128, tokens, 4096, heads, causal=True, **_PAGED)
            for heads in (16, 128)
            for tokens in (1, 2)
        ),
        _latent("sparse-prefill", 1, 4096, 8192, 128, topk=2048),
        _latent("sparse-fp8", 128, 1, 8192, 128, topk=2048, fp8=True, **_PAGED),
    ],
    comparisons=[
        Comparison("head dim 512, worst", "d512", "ck", ["efficient"], worst=True),
        Comparison("dense MLA", "mla", "ck", ["flash_mla"]),
        Comparison("dense MLA, worst", "mla", "ck", ["flash_mla"], worst=True),
        Comparison("sparse prefill", "sparse-prefill", "ck", ["flash_mla"]),
        Comparison("sparse fp8 decoding", "sparse-fp8", "ck", ["flash_mla"]),
    ],
)
