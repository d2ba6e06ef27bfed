"""The derivatives by a sink. Each takes an LSE that is stacked on its remainder."""

import math

from torch import Tensor


def weights(sink: Tensor, lse: Tensor) -> Tensor:
    """Its part of each query's softmax. An infinite LSE marks a row that has no weight to share."""
    return (sink[:, None] - lse[0].masked_fill(lse[0].isinf(), math.inf) - lse[1]).exp()


def gradient(sink: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    per_head = (weights(sink, lse) * delta).sum(-1)
    return -(per_head.sum(0) if delta.dim() == 3 else per_head).to(sink.dtype)
