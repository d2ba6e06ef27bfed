"""Dropout's seed and offset. Drawn before the op, they leave it pure and travel in stream order."""

from typing import Any

import torch
import torch._functorch.config as partitioner
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_IS_BEFORE_2_11 = torch.__version__ < "2.11"


def _draw(beside: Tensor) -> Tensor:
    return torch.randint(2**62, (2,), dtype=torch.int64, device=beside.device)


_opaque_draw = torch.library.custom_op(
    "flash_ck::draw_rng_state", _draw, mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
_opaque_draw.register_fake(_draw)


@_opaque_draw.register_vmap
def _draw_for_each(info: Any, in_dims: Any, beside: Tensor) -> tuple[Tensor, int]:
    return _opaque_draw(beside) + torch.arange(info.batch_size, device=beside.device)[:, None], 0


def _may_be_recomputed() -> bool:
    return torch.compiler.is_dynamo_compiling() and (
        partitioner.activation_memory_budget < 1 or partitioner.aggressive_recomputation
    )


def note_no_backward_pass() -> None:
    """Before 2.11, torch.compile crashes on a checkpointed draw that the graph's backward pass has no use for."""
    if _IS_BEFORE_2_11 and _may_be_recomputed():
        torch._dynamo.graph_break("under a memory budget, dropout in a call that needs no gradient needs torch 2.11")


def draw_rng_state(q: Tensor) -> Tensor:
    if _may_be_recomputed():
        # Told to save memory, torch.compile repeats the draw in the backward pass. It restores the generator first only
        # for an op that is inside a checkpoint, and that inductor has not replaced with its own generator. The
        # fresh `empty` keeps two draws in one graph from being merged as a common subexpression.
        # Under vmap, only a random tensor tells whether each sample is to have its own seed.
        fresh = torch.rand if torch._C._are_functorch_transforms_active() else torch.empty
        return checkpoint(_opaque_draw, fresh(1, device=q.device), use_reentrant=False)
    return _draw(q)
