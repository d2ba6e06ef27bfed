"""Compiled writes to inputs that interleave, as `kv[:, 0]` and `kv[:, 1]` do when they are cut outside the function.

PyTorch merges such inputs into their base, and builds their offsets into the graph. It neither guards those nor makes
them part of its caches' keys, so a graph that was traced for one layer of a pool would write to that layer for all.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslator


def _inputs_in_the_storage_of(written: Tensor, graph: torch.fx.Graph) -> list[Any]:
    inputs = (node.meta["grapharg"] for node in graph.find_nodes(op="placeholder"))
    strided = (x for x in inputs if x.fake_tensor is not None and x.fake_tensor.layout == torch.strided)
    return [x for x in strided if x.fake_tensor.untyped_storage() is written.untyped_storage()]


def _pin(context: Any) -> None:
    outermost = InstructionTranslator.current_tx().output.root_tracer.graph
    inputs = _inputs_in_the_storage_of(context.get_local("written").as_fake(), outermost)
    for place in sorted(compute_overlapping_tensors([x.fake_tensor for x in inputs], symbolic=True)):
        tensor, source = inputs[place].fake_tensor, inputs[place].source
        if not all(isinstance(n, int) for n in (*tensor.shape, *tensor.stride(), tensor.storage_offset())):
            raise ValueError(
                "with dynamic shapes, torch.compile cannot write to arguments that interleave in one tensor; "
                "pass that tensor whole, and cut it inside the compiled function"
            )
        offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
        install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
        context.graph().call_function(int, (tensor.storage_offset(),))  # does nothing, but is in the keys


def pin_offsets(written: Tensor) -> None:
    """Ties the graph that is being traced to where the inputs that interleave with `written` lie."""
    comptime(_pin)
