"""The forms that a call's lengths can give its problem, and all the kernels that a form launches."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from flash_ck._C import SHORT_KEYS
from flash_ck.rtc.pipelines import helpers
from flash_ck.rtc.problem import Problem
from flash_ck.rtc.solution import Solution
from flash_ck.rtc.toolchain.kernel import Kernel

# Between them they meet every row that a length can select. Decoding comes first, since it soon follows any prompt.
_LENGTHS = tuple(2**power for power in range(16))
_WHOLE_KEYS = 2 * SHORT_KEYS  # the most that a backward pass of one launch is made for
_SHORT_LENGTHS = (*range(16, SHORT_KEYS + 1, 16), _WHOLE_KEYS)
_WAVE_ROWS = 16  # that TMA stores at once, so they must be whole queries
_MOST_ROWS = (64, 128, 192, 0)  # that a call's amount of work may limit a tile to
_MIDDLING_KEYS = 1024  # too many for the tiles of brief calls, and too few for those of long ones


def with_heads(problem: Problem, group: int) -> Problem:
    """Says how many of a KV head's query heads may share a tile. Beyond 256 queries, its unused rows are few."""
    may_pack = problem.op in ("fwd", "splitkv") and not (problem.dropout or problem._blocked_bias)
    if problem.indexed or (may_pack and (problem.seqlen_q <= 256 or problem.page_size > 0)):
        return replace(problem, packed_heads=group, _band_heads=1)
    along_band = may_pack and not (problem.bias_dtype or is_masked(problem))
    return replace(problem, packed_heads=1, _band_heads=math.gcd(group, _WAVE_ROWS) if along_band else 1)


def is_masked(problem: Problem) -> bool:
    return problem.mask_dtype is not None or problem._mask_function is not None


def is_listed(problem: Problem, batch_invariant: bool) -> bool:
    """A small call would skip less than its lister takes. But tiles decide the rounding, and lists choose the tiles."""
    queries, keys = problem.seqlen_q, problem.seqlen_k
    skips = is_masked(problem) and not problem.indexed
    return skips and (batch_invariant or queries * keys > 256 * 256 or max(queries, keys) > 2048)


def is_short(problem: Problem, many_sequences: bool) -> bool:
    """One launch makes any backward pass quicker. Forward, small blocks pay only where they are many."""
    if problem._listed or problem.indexed:
        return False
    return problem.seqlen_k <= _WHOLE_KEYS if problem.op == "bwd" else problem.seqlen_k <= SHORT_KEYS and many_sequences


def roles(solution: Solution[Problem]) -> dict[str, Kernel]:
    """The kernels that a call may launch, by their names in `Kernels` of csrc/binding/plan/planners.h."""
    problem, tiling = solution.problem, solution._tiling
    kernels = {"main": solution._kernel}
    if problem.op == "splitkv":
        kernels["combine"] = helpers.combine(problem.output_dtype, problem.value_dim)
    if problem.op == "bwd":
        prepare, finish = solution._backward_ends
        if not tiling.whole:
            kernels["prepare"] = prepare
        if not tiling.whole or problem.split_heads:
            kernels["finish"] = finish
        if problem.deterministic and not tiling.whole:
            kernels["order_offsets"] = helpers.order_offsets()
        if solution._pipeline.persistent and not problem.deterministic:
            kernels["prepare_ahead"] = solution._prepare_ahead
    if problem._listed:
        kernels["lister"] = solution._lister
    if problem._blocked_bias:
        kernels["block_bias"] = helpers.block_scores(problem.bias_dtype, tiling.block_size)
    if problem.bias_gradient == "stored" or (problem.bias_gradient and not problem._blocked_bias):
        kernels["fill_dbias"] = helpers.fill_scores(problem.bias_dtype)
    if problem.bias_gradient and problem.deterministic:
        kernels["sum_dbias"] = helpers.sum_scores(problem.bias_dtype)
    return kernels


def launched_by(solution: Solution[Problem]) -> tuple[Kernel, ...]:
    return tuple(roles(solution).values())


def at_any_height(problem: Problem) -> Iterator[Problem]:
    """What a forward call could be with more work or less, on few keys or many, causal or not."""
    bands, heights = (problem.causal, not problem.causal), (0,) if problem._listed else _MOST_ROWS
    for causal, rows, keys in itertools.product(bands, heights, sorted({problem.seqlen_q, _MIDDLING_KEYS})):
        yield replace(problem, causal=causal, _most_rows=rows, seqlen_k=keys)


def at_any_length(problem: Problem, group: int, lengths: Sequence[int] = _LENGTHS) -> Iterator[Problem]:
    """What the same call could be at other lengths and batch sizes, with so many query heads for each KV head."""
    backward, forward = problem.op == "bwd", problem.op in ("fwd", "splitkv")
    # The length of their rows decides whether a bias or a mask is aligned.
    biases = ["aligned", *["unaligned"] * bool(problem.bias_dtype)]
    masks = (True, False) if problem.mask_dtype else (True,)
    if problem.bias_dtype and (backward or forward) and not (problem.page_size or problem.indexed):
        biases.append("blocked")
    splits = (False, True) if backward or (forward and not problem.dropout) else (False,)
    # An axis that a bias is broadcast along may have the size 1.
    gradients = (None,) if not problem.bias_gradient else ("stored",) if problem.deterministic else ("stored", "summed")
    walks = (True, False) if is_masked(problem) and not problem.indexed else (False,)
    heights: list[Problem] = []
    short: list[Problem] = []  # they come last, since few programs need them
    forms = itertools.product(lengths, splits, biases, masks, gradients, walks)
    for length, split, bias, aligned_mask, gradient, listed in forms:
        variant = replace(
            problem,
            op=problem.op if not forward else "splitkv" if split else "fwd",
            seqlen_q=length,
            split_heads=backward and split,
            aligned_bias=bias != "unaligned",
            aligned_mask=aligned_mask,
            bias_gradient=gradient,
            _blocked_bias=bias == "blocked",
            _listed=listed,
        )
        variant = replace(with_heads(variant, group), _short=False, _most_rows=0)
        yield variant
        if forward:
            heights += at_any_height(variant)
        if not listed and variant.op != "splitkv" and not (problem.page_size or problem.indexed):
            bands = itertools.product(_SHORT_LENGTHS, (False, True) if variant._band_heads > 1 else (variant.causal,))
            short += (replace(variant, seqlen_k=keys, causal=causal, _short=True) for keys, causal in bands)
    yield from heights + short
