"""Index tensors that never change, kept so that no step launches a kernel to make them."""

from collections.abc import Callable

import torch
from torch import Tensor

_Maker = Callable[..., Tensor]

# None is ever dropped, since a captured graph may hold its address.
_kept: dict[tuple[_Maker, int, torch.device], Tensor] = {}


def zeros(length: int, device: torch.device) -> Tensor:
    return _constant(torch.zeros, length, device)


def arange(length: int, device: torch.device) -> Tensor:
    return _constant(torch.arange, length, device)


def _constant(make: _Maker, length: int, device: torch.device) -> Tensor:
    capacity = 1 << length.bit_length()
    if (found := _kept.get((make, capacity, device))) is None:
        found = make(capacity, dtype=torch.int32, device=device)
        # One that is made in a capture has no values until that graph is replayed.
        if not (found.is_cuda and torch.cuda.is_current_stream_capturing()):
            _kept[make, capacity, device] = found
    return found[:length]
