"""The forms that a call's lengths can give its problem, and all the kernels that a form launches."""

import itertools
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
_MOST_ROWS = (128, 192, 0)  # that a call's amount of work may limit a tile to


def packed_heads(problem: Problem, group: int) -> int:
    """Beyond 256 queries, a tile's unused rows are too few to pay for losing TMA's stores."""
    may_pack = problem.op in ("fwd", "splitkv") and not problem.dropout
    packs = may_pack and (problem.seqlen_q <= 256 or problem.page_size > 0)
    return group if packs or problem.indexed else 1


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


def launched_by(solution: Solution[Problem]) -> tuple[Kernel, ...]:
    """Its own kernels; after those of a split call, the one that merges the splits; and last its lister."""
    problem = solution.problem
    merge = [helpers.combine(problem.output_dtype, problem.value_dim)] if problem.op == "splitkv" else []
    if problem.split_heads and solution._tiling.whole:
        merge = [solution._backward_ends[1]]
    return (*solution.kernels, *merge, *([solution._lister] if problem._listed else []))


def at_any_height(problem: Problem) -> Iterator[Problem]:
    """What a forward call could be with more work or less, causal or not."""
    for causal, rows in itertools.product(
        (problem.causal, not problem.causal), (0,) if problem._listed else _MOST_ROWS
    ):
        yield replace(problem, causal=causal, _most_rows=rows)


def at_any_length(problem: Problem, group: int, lengths: Sequence[int] = _LENGTHS) -> Iterator[Problem]:
    """What the same call could be at other lengths and batch sizes, with so many query heads for each KV head."""
    backward, forward = problem.op == "bwd", problem.op in ("fwd", "splitkv")
    # The length of their rows decides whether a bias or a mask is aligned.
    biases, masks = ((True, False) if dtype else (True,) for dtype in (problem.bias_dtype, problem.mask_dtype))
    splits = (False, True) if backward or (forward and not problem.dropout) else (False,)
    # An axis that a bias is broadcast along may have the size 1.
    gradients = ("stored", "summed") if problem.bias_gradient else (None,)
    walks = (True, False) if is_masked(problem) and not problem.indexed else (False,)
    heights: list[Problem] = []
    short: list[Problem] = []  # they come last, since few programs need them
    forms = itertools.product(lengths, splits, biases, masks, gradients, walks)
    for length, split, aligned_bias, aligned_mask, gradient, listed in forms:
        variant = replace(
            problem,
            op=problem.op if not forward else "splitkv" if split else "fwd",
            seqlen_q=length,
            split_heads=backward and split,
            aligned_bias=aligned_bias,
            aligned_mask=aligned_mask,
            bias_gradient=gradient,
            _listed=listed,
        )
        variant = replace(variant, packed_heads=packed_heads(variant, group), _short=False, _most_rows=0)
        yield variant
        if forward:
            heights += at_any_height(variant)
        if not listed and variant.op != "splitkv" and not (problem.page_size or problem.indexed):
            short += (replace(variant, seqlen_k=keys, _short=True) for keys in _SHORT_LENGTHS)
    yield from heights + short
