"""Builds kernels ahead of time into the cache, which then serves a machine with no compiler. Needs no GPU."""

import argparse
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import fields, replace
from typing import Any

import torch
from tqdm import tqdm

from flash_ck.backends import kernels
from flash_ck.limits import MAX_HEAD_DIM, NARROW_HEAD_DIM
from flash_ck.rtc import Kernel, Problem, variants
from flash_ck.rtc.pipelines import helpers
from flash_ck.rtc.pipelines.features import FP8
from flash_ck.rtc.toolchain import cache

_OWN_FLAGS = ("op", "dtype", "head_dim", "packed_heads", "split_heads", "seqlen_q", "seqlen_k")
_FEATURES = {field.name: field.default for field in fields(Problem) if field.repr and field.name not in _OWN_FLAGS}


def _features(text: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, equals, value in (word.partition("=") for word in text.split(",") if word not in ("", "none")):
        default = _FEATURES.get(name)
        if name not in _FEATURES or not (equals or isinstance(default, bool)):
            raise argparse.ArgumentTypeError(f"{name!r} must be a flag, or a name=value, among {', '.join(_FEATURES)}")
        is_flag, is_number = isinstance(default, bool), isinstance(default, int)
        found[name] = value.lower() not in ("0", "false") if is_flag else int(value) if is_number else value
    return found


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, meaning: str, **more: Any) -> None:
        parser.add_argument(flag, nargs="+", help=meaning, **more)

    add("--target", "such as gfx942 or sm_90a; by default this machine's GPUs")
    add("--op", "default: fwd bwd", choices=("fwd", "bwd", "jvp", "append"), default=["fwd", "bwd"])
    add("--dtype", "default: bfloat16", default=["bfloat16"])
    add("--head-dim", "default: 64 128", type=int, default=[64, 128])
    add("--group", "query heads for each KV head; default: 1", type=int, default=[1])
    add("--rotary-dim", "for append; default: 0", type=int, default=[0])
    add(
        "--features",
        "sets of fields of flash_ck.rtc.Problem, such as: none dropout,alibi page_size=16,cache_dtype=float8_e4m3fn "
        "shared_values,value_dim=512,indexed",
        type=_features,
        default=[{}],
    )
    parser.add_argument("--all-solutions", action="store_true", help="also those that only `tune` would choose")
    parser.add_argument("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)))


def _kernels(op: str, given: dict[str, Any], target: str, options: argparse.Namespace) -> Iterator[Kernel]:
    forward_only = any(map(given.get, ("page_size", "shared_values", "indexed"))) or given["head_dim"] > MAX_HEAD_DIM
    widest = max(given["head_dim"], given.get("value_dim", 0))
    forward_only |= given["dtype"] == "float32" and widest > NARROW_HEAD_DIM
    if op == "bwd" and (forward_only or given.get("cache_dtype", given["dtype"]) in FP8):
        return  # these have no backward pass
    if op != "bwd":
        given = {name: value for name, value in given.items() if name not in ("deterministic", "bias_gradient")}
    if op != "jvp":
        given = {name: value for name, value in given.items() if not name.endswith("_tangent")}
    elif not any(name.endswith("_tangent") for name in given):
        given = given | dict.fromkeys(("q_tangent", "k_tangent", "v_tangent"), True)
    problem = Problem(op="fwd" if op == "append" else op, **given)
    if op == "append":
        widths = [(problem.head_dim, problem.value_dim)]
        if problem.shared_values:  # as whole keys, and in two parts under `qv`
            widths = [(problem.head_dim, 0), (problem.head_dim - problem.value_dim, problem.value_dim)]
        for (head_dim, value_dim), rotary_dim, interleaved in itertools.product(
            widths, options.rotary_dim, (False, True)
        ):
            if head_dim < max(rotary_dim, 1) and problem.shared_values:
                continue
            yield helpers.append(
                dtype=problem.dtype,
                cache_dtype=problem.cache_dtype,
                head_dim=head_dim,
                value_dim=value_dim,
                angle_dtype=problem.dtype if rotary_dim else None,
                rotary_dim=rotary_dim,
                interleaved=interleaved,
            )
        return
    problems = [problem]
    refines_delta = op == "bwd" and problem.sink_dtype and problem.dtype == "float16"
    if refines_delta:  # by attending once more
        problems.append(replace(problem, op="fwd", descale=True, deterministic=False, bias_gradient=None))
    for each, group in itertools.product(problems, options.group):
        for variant in variants.at_any_length(each, group):
            for solution in variant.solutions(target)[: None if options.all_solutions else 1]:
                yield from variants.launched_by(solution)
    if op == "fwd" and problem.dropout:
        yield helpers.random_bytes()
    if op == "bwd" and problem.sink_dtype:
        yield helpers.sink_gradient(problem.sink_dtype)
    if refines_delta:
        yield from (helpers.fill_scores("float32"), helpers.refine_delta())


def run(options: argparse.Namespace) -> int:
    gpus = (kernels.for_gpu(index).arch for index in range(torch.cuda.device_count()))
    targets = options.target or sorted(set(gpus))
    if not targets:
        raise ValueError("this machine has no GPU, so name one with --target")
    choices = itertools.product(targets, options.op, options.dtype, options.head_dim, options.features)
    jobs = {
        (kernel, target): None
        for target, op, dtype, head_dim, features in choices
        for kernel in _kernels(op, {"dtype": dtype, "head_dim": head_dim, **features}, target, options)
    }
    with ThreadPoolExecutor(options.jobs) as pool:
        futures = [pool.submit(kernel.compile, target) for kernel, target in jobs]
        try:
            for future in tqdm(as_completed(futures), total=len(futures), unit="kernel"):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
    if cache.failed_to_store():
        raise OSError(f"the kernels could not be stored in {cache.root()}: set FLASH_CK_CACHE_DIR to a writable folder")
    print(f"{len(jobs)} kernels for {', '.join(targets)} are in {cache.root()}")
    return 0
