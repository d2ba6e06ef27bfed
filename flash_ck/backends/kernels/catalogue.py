"""Which kernels serve each kind of call. The binding asks once for each kind and class of lengths."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flash_ck import _C
from flash_ck.backends.kernels import conform
from flash_ck.backends.kernels.devices import Device
from flash_ck.backends.protocol import Append
from flash_ck.call import Attention
from flash_ck.limits import padded_dim
from flash_ck.mods import device_source, mask_function
from flash_ck.rtc import Kernel, Problem, Solution, spills, tuning, variants
from flash_ck.rtc.pipelines import helpers
from flash_ck.rtc.toolchain.kernel import dtype_name
from flash_ck.rtc.toolchain.log import logger

Chooser = Callable[[list[Solution]], Solution]
Loaded = dict[str, tuple[_C.Kernel, int]]  # by role, with the threads of each one's blocks

# Globals, and not context variables, because the backward pass runs on autograd's threads.
_forced: Chooser | None = None
_loads_every_height = False
_records: list[list[Solution]] = []


@contextlib.contextmanager
def force(chooser: Chooser) -> Iterator[None]:
    """Lets `chooser` pick from each problem's solutions, in all threads. For tuning and tests."""
    global _forced
    earlier, _forced = _forced, chooser
    _C.forget_choices()
    try:
        yield
    finally:
        _forced = earlier
        _C.forget_choices()


@contextlib.contextmanager
def every_height() -> Iterator[None]:
    """A forward call also loads the tiles that it would take if it had more work, or less. For a server's start-up."""
    global _loads_every_height
    _loads_every_height = True
    _C.forget_choices()
    try:
        yield
    finally:
        _loads_every_height = False


@contextlib.contextmanager
def record() -> Iterator[list[Solution]]:
    """Gives a list that receives each solution that any thread launches."""
    launched: list[Solution] = []
    _records.append(launched)
    try:
        yield launched
    finally:
        _records[:] = [other for other in _records if other is not launched]


class Catalogue:
    """Implements `_C.Catalogue`."""

    records = _records

    def __init__(self, device: Device) -> None:
        self._device = device
        self._foreseen: set[tuple[Problem, int, str | None]] = set()

    def choose(
        self, call: Attention, fields: dict[str, Any], batch_invariant: bool, many_sequences: bool
    ) -> tuple[Solution, _C.Tiles]:
        group = call.q.size(-2) // call.k.size(-2)
        problem = _problem_of(call, fields)
        listed = variants.is_listed(problem, batch_invariant)
        problem = replace(variants.with_heads(problem, group), _listed=listed)
        problem = replace(problem, _short=variants.is_short(problem, many_sequences))
        # A winner is one length's, and the longest sequence of a batch would choose it for all.
        offered = self._offered(problem, tuned=not (batch_invariant or _forced))
        solution = replace(_forced(offered) if _forced else self._device.best(offered), problem=problem)
        logger.info("%s on %s: %s", problem, solution.target, solution.name)
        self._foresee(problem, group)
        return solution, solution._tiles

    def allows_tf32(self) -> bool:
        if self._device.target.vendor != "cuda":
            return False
        matmul = torch.backends.cuda.matmul
        # From torch 2.9 on there are two ways to set it, and the older getter raises once the newer way has been used.
        precision = getattr(matmul, "fp32_precision", None)
        return bool(matmul.allow_tf32 if precision is None else precision == "tf32")

    def load(self, solution: Solution) -> Loaded:
        decodes = solution._tiling.few_queries and not solution.problem._most_rows
        if _loads_every_height and solution._pipeline.persistent and not decodes:
            for problem in variants.at_any_height(solution.problem):
                other = replace(self._offered(problem, tuned=True)[0], problem=problem)
                self._load(other._purpose, **variants.roles(other))
        return self._load(solution._purpose, **variants.roles(solution))

    def append(self, call: Append) -> Loaded:
        if call.q is not None:
            conform.check_dtype(call.q, self._device.target)
        cos, slots = call.rotary_cos, call.slot_mapping
        kernel = helpers.append(
            dtype=dtype_name(call.k.dtype),
            cache_dtype=dtype_name(call.k_cache.dtype),
            head_dim=call.k.size(-1),
            value_dim=0 if call.v is None else call.v.size(-1),
            angle_dtype=None if cos is None else dtype_name(cos.dtype),
            rotary_dim=0 if cos is None else 2 * cos.size(1),
            interleaved=call.rotary_interleaved,
            slot_dtype=None if slots is None else dtype_name(slots.dtype),
            query_dtype=None if cos is None or call.q is None else dtype_name(call.q.dtype),
        )
        return self._load("an append to a cache", main=kernel)

    def combine(self, out: Tensor) -> Loaded:
        return self._load("the merging of partial results", main=helpers.combine(dtype_name(out.dtype), out.size(-1)))

    def fill(self, out: Tensor) -> Loaded:
        return self._load("a gradient's sums", main=helpers.fill_scores(dtype_name(out.dtype)))

    def refine_delta(self) -> Loaded:
        return self._load("a sink's gradient in fp16", main=helpers.refine_delta())

    def sink_gradient(self, sink: Tensor) -> Loaded:
        return self._load("a sink's gradient", main=helpers.sink_gradient(dtype_name(sink.dtype)))

    def block_table(self) -> Loaded:
        return self._load("a BlockMask's table", main=helpers.block_table())

    def random_bytes(self) -> Loaded:
        return self._load("dropout's bytes", main=helpers.random_bytes())

    def _load(self, what: str, **kernels: Kernel) -> Loaded:
        loaded = self._device.load(list(kernels.values()), what)
        return {role: (each, kernels[role].threads) for role, each in zip(kernels, loaded, strict=True)}

    def _offered(self, problem: Problem, tuned: bool) -> list[Solution]:
        """Best first. A split call takes the tiles of the unsplit one, by which its splits were chosen."""
        if (pipeline := os.environ.get("FLASH_CK_PIPELINE")) not in (None, "", "portable"):
            raise ValueError(f"FLASH_CK_PIPELINE must be 'portable' or unset, got {pipeline!r}")
        whole = replace(problem, op="fwd") if problem.op == "splitkv" else problem
        offered = [
            each for each in whole._ranked(self._device.target.arch) if each.pipeline == pipeline or not pipeline
        ]
        winner = tuning.winner(self._device.name, whole) if tuned else None
        return [each for each in offered if each.name == winner] or offered

    def _foresee(self, problem: Problem, group: int) -> None:
        """Has the kernels for the call's other lengths built before they are needed."""
        anew = next(variants.at_any_length(replace(problem, seqlen_k=1), group))
        if _forced or (kind := (anew, group, os.environ.get("FLASH_CK_PIPELINE"))) in self._foreseen:
            return
        self._foreseen.add(kind)

        def kernels_of(variant: Problem, tuned: bool) -> Iterator[Kernel]:
            for solution in spills.possible_firsts(self._offered(variant, tuned)):
                yield from variants.launched_by(replace(solution, problem=variant))

        def kernels() -> Iterator[Kernel]:
            for variant in variants.at_any_length(problem, group):
                yield from kernels_of(variant, tuned=False)
            for queries, keys in tuning.tuned_lengths(self._device.name):
                for variant in variants.at_any_length(replace(problem, seqlen_k=keys), group, [queries]):
                    yield from kernels_of(variant, tuned=True)

        self._device.foresee(kernels)


def _page_size(call: Attention) -> int:
    """Left padding shifts the tiles against the pages. The kernels for pages of one token look up each row."""
    if call.block_table is None:
        return 0
    return call.k.size(1) if call.leftpad_k is None else 1


def _problem_of(call: Attention, fields: dict[str, Any]) -> Problem:
    fields |= Problem.score_fields(call)
    if fields["op"] != "bwd":
        fields |= {
            "descale": any(descale is not None for descale in (call.q_descale, call.k_descale, call.v_descale)),
            "max_logits": call.max_logits,
            "sink_dtype": None if call.sink is None else call.sink.dtype,
            "page_size": _page_size(call),
            "indexed": call.indices is not None,
            "scaled_rows": call.scaled_rows,
        }
    return Problem(
        dtype=call.q.dtype,
        cache_dtype=call.k.dtype,
        head_dim=call.q.size(-1),
        value_dim=padded_dim(call.v.size(-1), call.v.itemsize),
        mods=device_source(call.mods),
        _mask_function=mask_function(call.mods),
        causal=call.window_right >= 0,
        **fields,
    )
