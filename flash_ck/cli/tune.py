"""Times each solution of a problem on this GPU, and stores the winners for later runs."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from tqdm import tqdm

import flash_ck
from flash_ck.backends import kernels
from flash_ck.cli import device, timing
from flash_ck.limits import MAX_HEAD_DIM, NARROW_HEAD_DIM
from flash_ck.rtc import Solution, tuning

_AGREEMENT = 0.02  # of the norm: right 16-bit results differ by under half of it

Step = Callable[[], Sequence[Tensor]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", nargs="+", choices=("fwd", "bwd"), default=["fwd", "bwd"])
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--batch", type=int, default=4)
    add(
        "--seqlen",
        type=int,
        default=4096,
        help="of the queries; a result serves the lengths up to the same power of two",
    )
    add("--seqlen-k", type=int, help="default: --seqlen")
    add("--heads", type=int, default=16)
    add("--kv-heads", type=int, help="default: --heads")
    add("--head-dim", type=int, default=128)
    add("--value-dim", type=int, help="default: --head-dim")
    add("--page-size", type=int, help="read a paged cache; forward only")
    add("--shared-values", action="store_true", help="MLA: v is a view of k's leading columns; forward only")
    add("--topk", type=int, help="give each query `indices` of so many keys; forward only")
    add("--causal", action="store_true")
    add("--window", type=int, default=-1, help="how many keys to the left are visible")
    add("--dropout", type=float, default=0.0)
    add("--softcap", type=float, default=0.0)
    add("--alibi", action="store_true")
    add("--deterministic", action="store_true")
    device.add_argument(parser)


def _step(op: str, options: argparse.Namespace, memory: torch.device) -> Step:
    def random(tokens: int, heads: int, dim: int) -> Tensor:
        shape = (options.batch, tokens, heads, dim)
        return torch.randn(shape, device=memory).to(getattr(torch, options.dtype)).requires_grad_(op == "bwd")

    page, kv_heads = options.page_size or 1, options.kv_heads or options.heads
    keys = -(-(options.seqlen_k or options.seqlen) // page) * page
    q = random(options.seqlen, options.heads, options.head_dim)
    k, v = random(keys, kv_heads, options.head_dim), random(keys, kv_heads, options.value_dim or options.head_dim)
    shared = {
        "causal": options.causal,
        "window_size": (options.window, -1),
        "softcap": options.softcap,
        "alibi_slopes": torch.rand(options.heads, device=memory) / 8 if options.alibi else None,
    }
    if options.page_size:
        shared["block_table"] = (
            torch.randperm(options.batch * keys // page, device=memory).int().view(options.batch, -1)
        )
        k, v = (x.view(-1, page, *x.shape[2:]) for x in (k, v))
    if options.shared_values:
        if v.shape[-1] > k.shape[-1]:
            raise ValueError("--shared-values needs a --value-dim of at most --head-dim")
        v = k[..., : v.shape[-1]]
    if options.topk:
        shared["indices"] = torch.randint(keys, (*q.shape[:2], options.topk), dtype=torch.int32, device=memory)
    if options.page_size or options.topk:
        attend = functools.partial(flash_ck.flash_attn_with_kvcache, q, k, v, **shared)
    else:
        attend = functools.partial(
            flash_ck.flash_attn_func, q, k, v, options.dropout, deterministic=options.deterministic, **shared
        )
    if op == "fwd":
        return lambda: [attend()]
    out = attend()
    return functools.partial(torch.autograd.grad, out, (q, k, v), torch.randn_like(out), retain_graph=True)


def _tune(op: str, step: Step, backend: kernels.Kernels) -> None:
    solutions: list[Solution] = []

    def note_solutions(offered: list[Solution]) -> Solution:
        solutions[:] = offered
        return offered[0]

    def result() -> Tensor:
        torch.manual_seed(0)
        return torch.cat([tensor.float().flatten() for tensor in step()])

    with kernels.force(note_solutions):
        expected = result()
    on_gpu = backend.device.memory.type == "cuda"
    timers: dict[str, timing.Timer] = {}
    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(backend.device.load, solution.kernels, solution.name) for solution in solutions]
        for solution, load in tqdm(list(zip(solutions, loads, strict=True)), desc=op, unit="solution"):
            load.result()
            chosen = functools.partial(kernels.force, lambda _, solution=solution: solution)  # type: ignore[misc]
            with chosen():
                if not (difference := (result() - expected).norm() / expected.norm()) < _AGREEMENT:
                    raise RuntimeError(
                        f"{solution.name} differs from {solutions[0].name} by {difference:.3f} of the norm"
                    )
                timers[solution.name] = timing.GraphTimer([step]) if on_gpu else timing.host_timer([step], chosen)
    seconds = timing.race(timers, timing.THOROUGH if on_gpu else timing.ONCE)
    tuning.store(
        backend.device.name, solutions[0].problem, {name: round(took * 1e6, 2) for name, took in seconds.items()}
    )
    for name in sorted(seconds, key=seconds.__getitem__):
        print(f"{op} {seconds[name] * 1e6:>10.1f} us  {name}{'  (the default)' if name == solutions[0].name else ''}")


def run(options: argparse.Namespace) -> int:
    backend = device.find(options)
    tuning.results(tuning.path())  # a file that cannot be added to is better refused now
    memory = backend.device.memory
    # A backward pass can be captured only on its forward pass's stream, which must not be the default one.
    stream = torch.cuda.stream(torch.cuda.Stream()) if memory.type == "cuda" else contextlib.nullcontext()
    widest = NARROW_HEAD_DIM if options.dtype == "float32" else MAX_HEAD_DIM
    too_wide = max(options.head_dim, options.value_dim or 0) > widest
    forward_only = options.page_size or options.shared_values or options.topk or too_wide
    ops = [op for op in options.op if op == "fwd" or not forward_only]
    if not ops:
        raise ValueError(f"--page-size, --shared-values, --topk and a --head-dim above {widest} need --op fwd")
    with stream, torch.autograd.set_multithreading_enabled(False):
        for op in ops:
            _tune(op, _step(op, options, memory), backend)
    print(f"stored for {backend.device.name} in {tuning.path()}")
    return 0
