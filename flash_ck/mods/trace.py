"""Runs a user's functions on stand-in tensors, to learn their program.

An eager call does so unless it can tell that nothing which they read has changed, so no program goes stale.
torch.compile inlines the same code and guards what the function reads: its graph holds just the finished text.

`make_fx` cannot do this job. It takes hundreds of times as long, and torch.compile cannot inline it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime

from flash_ck.mods import dynamo, eager
from flash_ck.mods.recorder import ModTooLong, Recorder


def _rehearse(context: Any) -> None:
    """The compiler's tracer takes a minute to find that a function is too long, and an eager run a moment."""
    for name in ("score_mod", "mask_mod"):
        try:
            function, device = (context.get_local(local).as_python_constant() for local in (name, "device"))
            eager.record(**{"score_mod": None, "mask_mod": None, name: function}, device=device)
        except ModTooLong:
            raise
        except Exception:
            continue  # it closes over the graph's values, or has a fault that the tracer is about to name


def trace(
    score_mod: Callable[..., Any] | None, mask_mod: Callable[..., Any] | None, device: torch.device
) -> tuple[str, list[Tensor]]:
    """`Attention.mods` and `Attention.captured`."""
    # All of a recording is compiled, or none of it: a compiled piece would be reused for look-alike stand-ins.
    if not torch.compiler.is_dynamo_compiling():
        return eager.record(score_mod, mask_mod, device)
    comptime(_rehearse)
    with dynamo.unbroken():
        return Recorder(device).record(score_mod, mask_mod)
