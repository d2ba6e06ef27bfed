"""`attention_chunk`, as a mask function that hides the other chunks and a window that skips the distant ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_ck import checks
from flash_ck.call import DENSE, VARLEN
from flash_ck.limits import MAX_TOKENS


class Tokens(NamedTuple):
    """A call's queries or keys, unchecked."""

    name: str  # "q" or "k"
    tensor: Tensor
    cu_seqlens: Tensor | None = None
    seqused: Tensor | None = None

    def lengths(self, device: torch.device, batch: int | None = None) -> Tensor:
        if self.seqused is not None:
            name, lengths = f"seqused_{self.name}", self.seqused
            checks.axes(name, lengths, ("batch",))
            checks.tensor(name, lengths, checks.INDEX, device)
        elif self.cu_seqlens is not None:
            name = f"cu_seqlens_{self.name}"
            checks.sequence_count(name, self.cu_seqlens, device)
            lengths = self.cu_seqlens.diff()
        else:
            name, shape = self.name, checks.axes(self.name, self.tensor, DENSE)
            lengths = torch.full(shape[:1], shape[1], dtype=torch.int32, device=device)
        if batch is not None and lengths.shape[0] != batch:
            raise ValueError(f"{name} must describe {batch} sequences, as the queries do, got {lengths.shape[0]}")
        return lengths


def band(window_size: checks.Window, attention_chunk: int, queries: Tokens, keys: Tokens) -> dict[str, Any]:
    """flash_ck's keywords. Query i sees key j only if j and i + seqlen_k - seqlen_q are in one chunk."""
    if not attention_chunk:
        return {"window_size": window_size}
    if not 0 < (chunk := checks.integer("attention_chunk", attention_chunk)) <= MAX_TOKENS:
        raise ValueError(f"attention_chunk must be from 0 to {MAX_TOKENS}, got {chunk}")
    checks.axes("q", queries.tensor, DENSE if queries.cu_seqlens is None else VARLEN)
    device = queries.tensor.device
    seqlens_q = queries.lengths(device)
    offsets = (keys.lengths(device, seqlens_q.shape[0]) - seqlens_q).int()

    def in_one_chunk(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        position = q_idx + offsets[b]
        first = position - position % chunk
        return (kv_idx >= first) & (kv_idx < first + chunk)

    window = [chunk - 1 if side < 0 else min(side, chunk - 1) for side in checks.window(window_size)]
    return {"window_size": window, "mask_mod": in_one_chunk}
