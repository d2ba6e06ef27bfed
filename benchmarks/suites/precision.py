"""fp32 beside PyTorch's memory-efficient kernel; the JVP and vmap beside our own plain call."""

from benchmarks.suites.parts import Case, Comparison, Suite
from benchmarks.workloads import Workload

_FP32 = ["ck", "tf32", "efficient"]

PRECISION = Suite(
    cases=[
        Case("fp32-d64", Workload(8, 2048, 2048, 16, 16, 64, 64, fp32=True), _FP32),
        Case("fp32-d128-causal", Workload(2, 4096, 4096, 16, 16, 128, 128, causal=True, fp32=True), _FP32),
        *(
            Case(f"jvp-d{d}", Workload(4, 4096, 4096, 2048 // d, 2048 // d, d, d), ["ck", "jvp"], ["fwd"])
            for d in (64, 128)
        ),
        Case("vmap-8", Workload(8, 2048, 2048, 16, 16, 128, 128, causal=True), ["ck", "vmap"]),
    ],
    comparisons=[
        Comparison("fp32, worst", "fp32", "ck", ["efficient"], worst=True),
        Comparison("TF32, worst", "fp32", "tf32", ["efficient"], worst=True),
        Comparison("JVP, worst", "jvp", "jvp", ["ck"], metric="time", worst=True),
        Comparison("vmap over 8", "vmap", "vmap", ["ck"], metric="time"),
    ],
)
