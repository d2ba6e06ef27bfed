"""Checks each family of kernels on this GPU against float64, and prints a report fit for a bug tracker."""

import argparse
import functools
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from flash_ck.backends import kernels
from flash_ck.backends.blockwise import Blockwise
from flash_ck.backends.protocol import Append, Backend, Gradients, Tangents
from flash_ck.call import Attention
from flash_ck.checks import lse_dtype, lse_shape, output_dtype
from flash_ck.cli import device, info
from flash_ck.limits import SCALED_GROUP, SCALED_HEAD_DIM, SCALED_VALUE_DIM
from flash_ck.ops.overlap import is_leading_columns
from flash_ck.rtc import Solution, pipelines
from flash_ck.rtc.toolchain.kernel import dtype_name

_BATCH, _HEADS, _KEYS, _PAGE = 2, 4, 336, 16
_FP32_BOUND = 2**-18  # there the exponentials and the sums round as coarsely as the result

_Options = dict[str, Any]


class Case(NamedTuple):
    name: str
    call: Attention | Append
    backward: bool = False
    deterministic: bool = False
    jvp: bool = False
    eps: float = 0.0  # the bound, if it is not q's epsilon


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-k", default="", type=re.compile, metavar="REGEX", help="only the cases whose names match")
    device.add_argument(parser)


def _cases(fp8: torch.dtype | None, long_keys: int) -> list[Case]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    def attention(
        queries: int, dim: int, dtype: torch.dtype = torch.bfloat16, kv_heads: int = 2, **more: Any
    ) -> Attention:
        k, v = (random(_BATCH, _KEYS, kv_heads, dim, dtype=dtype) for _ in range(2))
        return Attention(random(_BATCH, queries, _HEADS, dim, dtype=dtype), k, v, dim**-0.5, **more)

    def ints(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    def on_cache(call: Attention, change: Callable[[Tensor], Tensor]) -> Attention:
        return call._replace(k=change(call.k), v=change(call.v))

    dropout: _Options = {"dropout_p": 0.2, "rng_state": torch.tensor([1234, 5678])}
    scores: _Options = {"softcap": 4.0, "alibi_slopes": random(_HEADS, dtype=torch.float32).abs() / 8}
    pairwise: _Options = {
        "bias": random(1, _HEADS, 290, _KEYS),
        "attn_mask": random(_BATCH, 1, 290, _KEYS) > -1,
        "sink": random(_HEADS),
    }
    lengths: _Options = {
        "cu_seqlens_q": ints(0, 3, 3, 500),
        "cu_seqlens_k": ints(0, 90, 150, 660),
        "max_seqlen_q": 497,
        "max_seqlen_k": 510,
    }
    varlen = on_cache(attention(290, 64, window_right=0, **lengths), lambda x: x.flatten(0, 1))
    table = torch.randperm(_BATCH * _KEYS // _PAGE, generator=generator).int().view(_BATCH, -1)
    cached: _Options = {"seqused_k": ints(_KEYS - 5, 77), "window_right": 0}

    def paged(queries: int, **more: Any) -> Attention:
        return on_cache(
            attention(queries, 128, block_table=table, **cached, **more), lambda x: x.view(-1, _PAGE, 2, 128)
        )

    def latent(k: Tensor, **more: Any) -> Attention:
        return Attention(random(_BATCH, 2, 16, SCALED_HEAD_DIM), k, k[..., :SCALED_VALUE_DIM], 0.05, **cached, **more)

    latents, lists = (
        random(_BATCH, _KEYS, 1, SCALED_HEAD_DIM),
        torch.randint(-1, _KEYS, (_BATCH, 2, 200), generator=generator),
    )
    values, rotated = latents.split(SCALED_VALUE_DIM, -1)
    scales = random(_BATCH, _KEYS, 1, SCALED_VALUE_DIM // SCALED_GROUP, dtype=torch.float32).abs() / 4 + 0.5
    scaled = torch.cat(
        [x.view(torch.uint8) for x in (values.to(torch.float8_e4m3fn), scales, rotated.contiguous())], -1
    )
    cache, angles = attention(3, 64), random(_KEYS, 16, dtype=torch.float32)
    rotary: _Options = {"rotary_cos": angles.cos().bfloat16(), "rotary_sin": angles.sin().bfloat16(), "q": cache.q}
    cases = [
        Case("d64 fp16", attention(290, 64, torch.float16, kv_heads=_HEADS), backward=True),
        Case("d128 causal", attention(290, 128, window_right=0), backward=True),
        Case("d256 fp16 dropout", attention(290, 256, torch.float16, **dropout), backward=True),
        Case(
            "d96 window, softcap, ALiBi", attention(290, 96, window_left=100, window_right=20, **scores), backward=True
        ),
        Case("d128 bias, mask, sink", attention(290, 128, **pairwise), backward=True),
        Case("d64 varlen, deterministic", varlen._replace(q=varlen.q.flatten(0, 1)), backward=True, deterministic=True),
        Case("d64 fp32 softcap, ALiBi", attention(290, 64, torch.float32, **scores), backward=True, eps=_FP32_BOUND),
        Case("d128 fp32 causal", attention(290, 128, torch.float32, window_right=0), backward=True, eps=_FP32_BOUND),
        Case("d512 fp32", attention(130, 512, torch.float32), eps=_FP32_BOUND),
        Case("d128 causal JVP", attention(290, 128, window_right=0), jvp=True),
        Case("d64 fp16 JVP, softcap, ALiBi", attention(290, 64, torch.float16, **scores), jvp=True),
        Case("decode, split", attention(1, 128, num_splits=3, **cached)),
        Case("decode, paged", paged(2, num_splits=2)),
        Case("prefill, paged", paged(70)),
        Case("decode, fp8 cache", on_cache(attention(1, 128, **cached), lambda x: x.to(fp8 or torch.float8_e4m3fn))),
        Case("d512 causal", attention(130, 512, window_right=0), backward=True),
        Case("MLA, paged", latent(latents.view(-1, _PAGE, 1, SCALED_HEAD_DIM), block_table=table, num_splits=2)),
        Case(
            "MLA, qv", attention(2, 64, kv_heads=1, qv=random(_BATCH, 2, _HEADS, SCALED_VALUE_DIM))._replace(v=values)
        ),
        Case("MLA, indices", latent(latents, indices=lists)),
        Case("MLA, indices, scaled rows", latent(scaled.view(torch.float8_e4m3fn), indices=lists, scaled_rows=True)),
        Case("d128 indices", attention(2, 128, indices=lists, num_splits=2, **cached)),
        Case(
            "column-major values",
            (c := attention(290, 64))._replace(v=c.v.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)),
        ),
        Case(
            "append, rotary",
            Append(cache.k, cache.v, random(_BATCH, 3, 2, 64), random(_BATCH, 3, 2, 64), ints(5, 77), **rotary),
        ),
    ]
    cases += [Case("fp8 products", attention(290, 128, fp8, window_right=0))] if fp8 else []

    # What a long sum drops cancels out unless its terms share a sign.
    long = [torch.randn(1, tokens, 1, 128, generator=generator) / 2 + 1 for tokens in (70, long_keys, long_keys)]
    for dtype in filter(None, (torch.bfloat16, torch.float16, fp8)):
        q, k, v = (x.to(dtype) for x in long)
        cases.append(Case(f"long, mean 1, {dtype_name(dtype)}", Attention(q, k, v, 0.05), eps=2**-7))
    return cases


def _results(backend: Backend, case: Case, move: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    fields: list[Any] = [move(value) if isinstance(value, Tensor) else value for value in case.call]
    call: Any = type(case.call)(*fields)
    q = call.q
    if isinstance(case.call, Append):
        backend.append(call, rotated := torch.empty_like(q))
        return {"q": rotated, "k_cache": call.k_cache, "v_cache": call.v_cache}
    if is_leading_columns(case.call.v, case.call.k):
        call = call._replace(v=call.k[..., : call.v.size(-1)])
    out = q.new_empty(*q.shape[:-1], call.v.size(-1), dtype=output_dtype(q))
    lse = q.new_empty(2, *lse_shape(q), dtype=lse_dtype(q))
    found = {"out": out}
    if case.jvp:
        found |= {"dout": torch.empty_like(out), "dlse": torch.empty_like(lse[0])}
        dq, dk, dv = (x.flip(1) for x in (q, call.k, call.v))
        backend.jvp(call, out, lse, Tangents(dq, dk, dv, None, found["dout"], found["dlse"]))
    else:
        backend.forward(call, out, lse, None)
    found["lse"] = lse[0].nan_to_num(torch.nan, neginf=0.0)
    if case.backward:
        dout = move(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(case.call.k.dtype))
        dq, dk, dv = map(torch.empty_like, (q, call.k, call.v))
        dbias = None if call.bias is None else torch.empty_like(call.bias)
        backend.backward(call, Gradients(out, lse, dout, None, dq, dk, dv, dbias, None, case.deterministic))
        found |= {"dq": dq, "dk": dk, "dv": dv} | ({} if dbias is None else {"dbias": dbias})
    return found


def _check(backend: kernels.Kernels, case: Case) -> tuple[bool, str]:
    """Rounding leaves a right result about a third of an epsilon from the truth, in norm. The bound is one."""
    assert case.call.q is not None
    bound = case.eps or torch.finfo(case.call.q.dtype).eps
    stays = case.call.k if getattr(case.call, "scaled_rows", False) else None  # its bytes are of three dtypes
    exact = _results(Blockwise(), case, lambda x: x.double() if x.is_floating_point() and x is not stays else x)
    try:
        found = _results(backend, case, lambda x: x.to(backend.device.memory, copy=True))
        errors = {name: float((found[name].cpu().double() - x).norm() / x.norm()) / bound for name, x in exact.items()}
    except (RuntimeError, ValueError) as error:
        return False, f"{type(error).__name__}: {error}"
    return all(error <= 1 for error in errors.values()), "  ".join(f"{name} {e:.2f}" for name, e in errors.items())


def _prefer(pipeline: str, solutions: list[Solution]) -> Solution:
    return next((solution for solution in solutions if solution.pipeline == pipeline), solutions[0])


def run(options: argparse.Namespace) -> int:
    backend = device.find(options)
    target = backend.device.target
    long_keys = 2**16 if backend.device.memory.type == "cuda" else 2**12  # the simulator is slow
    fp8 = getattr(torch, target.fp8) if target.fp8 else None
    cases = [case for case in _cases(fp8, long_keys) if options.k.search(case.name)]
    if not cases:
        raise ValueError(f"no case matches {options.k.pattern!r}")
    print(
        *info.report()[0],
        f"{'tested':<14}{backend.device.name}",
        "",
        "errors in epsilons of q's dtype, or of bf16 in the long cases, or in 32 of fp32's; 1 passes",
        sep="\n",
    )
    outcomes = []
    for pipeline in (each.name for each in pipelines.of(target)):
        with kernels.force(functools.partial(_prefer, pipeline)), ThreadPoolExecutor() as pool:
            checks = pool.map(functools.partial(_check, backend), cases)
            for case, (passed, errors) in zip(
                cases, tqdm(checks, pipeline, len(cases), leave=False, disable=None), strict=True
            ):
                tqdm.write(f"{'ok' if passed else 'FAILED':<8}{pipeline:<10}{case.name:<30}{errors}")
                outcomes.append(passed)
    print(f"{sum(outcomes)} passed, {outcomes.count(False)} failed")
    return not all(outcomes)
