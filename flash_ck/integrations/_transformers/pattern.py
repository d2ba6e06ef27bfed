"""Which keys each query sees, in the terms that the kernels take."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Window = tuple[int, int]
OPEN: Window = (-1, -1)


def may_wait(tensor: Tensor) -> bool:
    """Whether the host can read the tensor's values."""
    return not (torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


@dataclass
class Pattern:
    """A key is visible if every part allows it. All layers of one forward pass share a pattern."""

    shape: tuple[int, int, int]  # batch, queries, keys
    window: Window = OPEN
    live_keys: Tensor | None = None  # (batch,), in a cache of fixed size
    padding: Tensor | None = None  # (batch, 1, 1, keys), true at real tokens
    irregular: Tensor | None = None  # (batch, heads, queries, keys), with the padding in it
    documents: Tensor | None = None  # (batch, tokens): the number of each token's document
    cu_seqlens: Tensor | None = None  # the same documents in the flattened batch, where they could be counted
    # The positions that a layer was last given, and what `packed_by` made of them.
    _packed: "tuple[Tensor, Pattern] | None" = field(default=None, init=False)

    @property
    def attn_mask(self) -> Tensor | None:
        return self.padding if self.irregular is None else self.irregular

    def hides_nothing(self) -> bool:
        return self.window == OPEN and self.attn_mask is None and self.documents is None

    def to(self, device: torch.device) -> "Pattern":
        moved: dict[str, Any] = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **moved)

    def visible(self, device: torch.device) -> Tensor:
        """The whole (batch, 1, queries, keys) mask."""
        batch, queries, keys = self.shape
        live_keys = keys if self.live_keys is None else self.live_keys.view(-1, 1, 1, 1)
        diagonal = torch.arange(queries, device=device).unsqueeze(1) + (live_keys - queries)
        ahead = torch.arange(keys, device=device) - diagonal
        left, right = self.window
        visible = torch.ones(batch, 1, queries, keys, dtype=torch.bool, device=device)
        if left >= 0:
            visible = visible & (ahead >= -left)
        if right >= 0:
            visible = visible & (ahead <= right)
        if self.documents is not None:
            visible = visible & (self.documents[:, None, :, None] == self.documents[:, None, None])
        return visible if self.attn_mask is None else visible & self.attn_mask

    def with_documents(self, documents: Tensor) -> "Pattern":
        """`documents` numbers each row's tokens. Documents that are runs of tokens can be attended one by one."""
        cu_seqlens = None
        if may_wait(documents):
            steps = documents.diff(prepend=documents[:, :1] - 1)
            if not (steps < 0).any():
                cu_seqlens = _starts_to_cu_seqlens(steps)
        return replace(self, documents=documents.int(), cu_seqlens=cu_seqlens)

    def packed_by(self, position_ids: Tensor) -> "Pattern":
        """With a document starting wherever a row's positions return to their least, unless the batch has padding."""
        if self.documents is not None or (self.padding is not None and may_wait(self.padding)):
            return self
        if torch.compiler.is_compiling():
            return self._split_at_restarts(position_ids)
        if self._packed is None or self._packed[0] is not position_ids:
            self._packed = position_ids, replace(self._split_at_restarts(position_ids))
        return self._packed[1]

    def _split_at_restarts(self, position_ids: Tensor) -> "Pattern":
        batch, tokens, _ = self.shape
        restarts = (position_ids == position_ids.amin(1, keepdim=True))[:, 1:]
        if self.padding is not None:  # a pad's position means nothing, and is often 0
            restarts = restarts & self.padding.all()
        starts = F.pad(restarts, (1, 0), value=True).expand(batch, tokens)
        cu_seqlens = _starts_to_cu_seqlens(starts) if may_wait(starts) else None
        if cu_seqlens is not None and len(cu_seqlens) == batch + 1:
            return self
        return replace(self, documents=starts.cumsum(1, dtype=torch.int32), cu_seqlens=cu_seqlens)


def _starts_to_cu_seqlens(starts: Tensor) -> Tensor:
    return F.pad(starts.flatten(), (0, 1), value=1).nonzero().flatten().int()
