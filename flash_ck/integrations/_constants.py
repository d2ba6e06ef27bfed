"""Index tensors that never change, kept so that no step launches a kernel to make them."""

import torch
from torch import Tensor

from flash_ck.ops import library

# None is ever dropped, since a captured graph may hold its address.
_kept: dict[tuple[int, torch.device], Tensor] = {}


def arange(length: int, device: torch.device) -> Tensor:
    if library.is_watched():  # a tracer's tensor must not be kept
        return torch.arange(length, dtype=torch.int32, device=device)
    capacity = 1 << length.bit_length()
    if (found := _kept.get((capacity, device))) is None:
        found = torch.arange(capacity, dtype=torch.int32, device=device)
        # One that is made in a capture has no values until that graph is replayed.
        if not (found.is_cuda and torch.cuda.is_current_stream_capturing()):
            _kept[capacity, device] = found
    return found[:length]
