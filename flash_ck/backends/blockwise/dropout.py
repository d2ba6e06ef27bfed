"""Dropout's random bytes: the same function of (seed, offset, batch, head, query, key) as in the kernels.

One Philox block holds the 16 bytes of four queries by four keys. Tokens share a block when they are
{2g, 2g + 1, 2g + 8, 2g + 9} of a run of 16, since those are the ones that a lane of a matrix instruction holds.
"""

import torch
from torch import Tensor

from flash_ck.backends.blockwise.sequence import Keys, Span, positions

_ROUNDS = 7  # the fewest at which Philox4x32 passes BigCrush
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF


def _philox(counter: list[Tensor], key: list[int]) -> list[Tensor]:
    """Philox4x32, with each word in an int64. A product may wrap, which leaves its 64 bits as they should be."""
    for _ in range(_ROUNDS):
        first, second = counter[0] * _MULTIPLIERS[0], counter[2] * _MULTIPLIERS[1]
        words = ((second >> 32) ^ counter[1] ^ key[0], second, (first >> 32) ^ counter[3] ^ key[1], first)
        counter = [word & _WORD for word in words]
        key = [(word + step) & _WORD for word, step in zip(key, _KEY_STEPS, strict=True)]
    return counter


def _groups(tile: Keys) -> tuple[Tensor, Tensor]:
    """The groups that a tile's tokens fall in, and each token's index among those groups' places."""
    x = positions(tile)
    groups, which = ((x >> 4) * 4 + ((x >> 1) & 3)).unique(return_inverse=True)
    return groups, which * 4 + (x & 1) + 2 * ((x >> 3) & 1)


def random_bytes(span: Span, queries: slice, keys: Keys) -> Tensor:
    assert span.call.rng_state is not None
    seed, offset = span.call.rng_state.tolist()
    heads = span.call.q.shape[-2]
    streams = positions(slice(span.batch.start * heads, span.batch.stop * heads)).view(-1, heads, 1, 1)
    (query_groups, query_places), (key_groups, key_places) = _groups(queries), _groups(keys)

    counter = [key_groups, query_groups[:, None], streams, streams.new_tensor(offset & _WORD)]
    words = torch.stack(_philox(counter, [seed & _WORD, ((seed ^ offset) >> 32) & _WORD]), dim=-2)
    block_bytes = torch.stack([(words >> shift).to(torch.uint8) for shift in (0, 8, 16, 24)], dim=-1)
    return block_bytes.flatten(-2).flatten(2, 3)[:, :, query_places][..., key_places]


def factors(span: Span, queries: slice, keys: Keys, dtype: torch.dtype) -> Tensor:
    """What dropout multiplies each probability by."""
    return (random_bytes(span, queries, keys) <= span.call.keep_threshold).to(dtype) / (1 - span.call.dropout_p)
