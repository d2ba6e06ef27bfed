"""Each row of each tile table, whether or not a call would choose it.

By default a sample runs in the simulator. With --backend, all rows of those backends' targets run.
"""

import itertools

import pytest
import torch

from flash_ck.backends import kernels
from flash_ck.rtc import pipelines
from flash_ck.rtc.toolchain.targets import find_target
from tests.kernels.sample import AMD_TARGETS, spread
from tests.support import layouts
from tests.support.tangents import verify_jvp
from tests.support.verify import verify

# Every row takes one of these, and head dims that are its tier's own or less by so much.
VARIANTS = {
    "causal": (lambda backend, sq, sk: {"causal": True}, (0, 0)),
    "dropout": (lambda backend, sq, sk: {"dropout_p": 0.3, "window_size": (sk // 2, 9)}, (0, 0)),
    "narrow": (lambda backend, sq, sk: {"softcap": 4.0, "alibi_slopes": backend.rand(2) / 8}, (24, 56)),
    "bias": (lambda backend, sq, sk: {"bias": backend.randn(1, 2, sq, sk), "deterministic": True}, (0, 8)),
    "listed": (lambda backend, sq, sk: {"attn_mask": (backend.rand(1, 2, sq, sk) < 0.7).tril(sk // 4)}, (0, 0)),
    "varlen": (
        lambda backend, sq, sk: {
            "attend": layouts.varlen,
            "seqused_q": backend.index([sq - 1]),
            "seqused_k": backend.index([sk - 3]),
        },
        (8, 0),
    ),
}


def rows(target):
    found = [
        (op, dtype, tier, tiling, f"{pipeline.name} {tiling.name}")
        for pipeline in pipelines.of(find_target(target))
        for dtype, op in itertools.product(("bfloat16", "float32"), ("fwd", "bwd", "jvp"))
        for tier in pipeline.tiers(op, dtype, find_target(target))
        for tiling in tier.tilings
    ]
    return [(target, *row, variant) for row, variant in zip(found, itertools.cycle(VARIANTS))]


def pytest_generate_tests(metafunc):
    every = [row for target in (*AMD_TARGETS, "sm_90a") for row in rows(target)]  # sm_90a has sm_80's too
    if option := metafunc.config.getoption("backend"):
        names = [name for name in option.split(",") if name not in ("torch", "gpu:portable") and "+" not in name]
        cases = [(name, *row) for name in names for row in rows(target_of(name))]
    else:
        cases = [(f"sim:{row[0]}", *row) for row in spread(every, default=9, ci=37)]
    ids = [
        f"{name}-{op}-{dtype}-d{tier.head_dim}-{row.replace(' ', ',')}-{variant}"
        for name, _, op, dtype, tier, _, row, variant in cases
    ]
    metafunc.parametrize(("name", "target", "op", "dtype", "tier", "tiling", "row", "variant"), cases, ids=ids)


def target_of(name):
    return (kernels.for_gpu(0) if name == "gpu" else kernels.for_host(name)).arch


def test_row(use_backend, name, target, op, dtype, tier, tiling, row, variant):
    if tiling.shared_kib > find_target(target).shared_kib or (tiling.fp8 and not find_target(target).fp8):
        pytest.skip(f"the row is for others of {target}'s family")
    backend = use_backend(name)
    is_special = tiling.fp8 or tiling.widens_late or tiling.shared_values or (tiling.whole and variant == "listed")
    make_options, less = VARIANTS["causal" if is_special else variant]
    if (op, row.split()[0], tiling.asynchronous) == ("fwd", "cdna", True):
        less = [columns // 32 * 32 for columns in less]  # it refuses other head dims
    # The tile's own loop goes round its stages, and both of its edges are ragged.
    steps = max(tiling.stages + 1, 3)
    sq, sk = (
        (tiling.queries + 5, steps * tiling.keys + 7) if op != "bwd" else (steps * tiling.queries + 5, tiling.keys + 7)
    )
    sk -= 10 * tiling.whole
    tensors = backend.qkv(1, sq, sk, 2, 1, tier.head_dim - less[0], tier.value_dim - less[1], getattr(torch, dtype))
    narrow = "qkv" if tiling.fp8 else "kv" if tiling.widens_late else ""
    tensors = [x.to(backend.fp8) if name in narrow else x for name, x in zip("qkv", tensors, strict=True)]

    options = make_options(backend, sq, sk)
    if tiling.shared_values:
        tensors[2] = tensors[1][..., : tier.value_dim].clone()
        options["attend"] = layouts.aliased(layouts.dense)

    def chooser(solutions):
        if (solutions[0].problem.op == "bwd") != (op == "bwd"):
            return solutions[0]
        return next(solution for solution in solutions if solution.name == row)

    with kernels.force(chooser), backend.record() as launched:
        train = {} if op == "bwd" else {"train": ()}
        (verify_jvp if op == "jvp" else verify)(backend, *tensors, num_splits=1, **train, **options)
    assert (op, row) in {(solution.problem.op, solution.name) for solution in launched}
