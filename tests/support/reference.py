"""Attention as the manual defines it, on whole matrices. It shares no code with the library.

Every call is a padded batch here: `layouts` turns one into a varlen, cached or paged call.
"""

import math
from typing import NamedTuple

import numpy as np
import torch


class Result(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    # The rest is what the tolerance needs. q, k and v have heads on axis 1, and zeros where they are dead.
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scale: float
    scores: torch.Tensor
    p: torch.Tensor  # before dropout
    sink_p: torch.Tensor
    dropout: torch.Tensor | float  # what multiplies p


class Band(NamedTuple):
    live_queries: torch.Tensor  # (b, sq)
    ahead: torch.Tensor  # (b, sq, sk): j - i - o
    visible: torch.Tensor  # (b, sq, sk)


def band(q, k, causal=False, window_size=(-1, -1), diagonal="bottom_right", seqused_q=None, seqused_k=None, **_):
    def lengths(x, used):
        return (torch.full((len(x),), x.shape[1], device=x.device) if used is None else used.long())[:, None, None]

    queries, keys = lengths(q, seqused_q), lengths(k, seqused_k)
    i, j = torch.arange(q.shape[1], device=q.device)[:, None], torch.arange(k.shape[1], device=q.device)
    offset = keys - queries if diagonal == "bottom_right" else 0 * keys + (0 if diagonal == "top_left" else diagonal)
    ahead = j - i - offset
    visible = (i < queries) & (j < keys)
    left, right = window_size[0], 0 if causal else window_size[1]
    if left is not None and left >= 0:
        visible &= ahead >= -left
    if right is not None and right >= 0:
        visible &= ahead <= right
    return Band((i < queries)[..., 0], ahead, visible)


def times_listed(indices, keys):
    """(b, sq, sk): how often each query lists each key."""
    return (indices[..., None] == torch.arange(keys, device=indices.device)).sum(-2)


def attention(
    q, k, v, dtype, *, softmax_scale=None, softcap=0.0, alibi_slopes=None, bias=None, attn_mask=None,
    learnable_sink=None, dropout_p=0.0, random_bytes=None, q_descale=None, k_descale=None, v_descale=None,
    causal=False, window_size=(-1, -1), diagonal="bottom_right", seqused_q=None, seqused_k=None,
    score_mod=None, mask_mod=None, qv=None, indices=None, attention_chunk=0,
):  # fmt: skip
    """Every step is done in `dtype`: float64 for the truth, the inputs' own for the error of plain PyTorch."""
    batch, queries, heads, _ = q.shape
    kv_heads = k.shape[2]
    live_queries, ahead, visible = band(q, k, causal, window_size, diagonal, seqused_q, seqused_k)

    def operand(x, live, descale):
        x = x.to(dtype).where(live[..., None, None], 0).transpose(1, 2).repeat_interleave(heads // x.shape[2], 1)
        if descale is None:
            return x
        descale = torch.as_tensor(descale, device=x.device).expand(batch, kv_heads)
        return (x * descale.repeat_interleave(heads // kv_heads, 1)[..., None, None]).to(dtype)

    if indices is not None:
        times = times_listed(indices, k.shape[1])
        visible = visible & (times > 0)
    seen = visible.any(1)
    q, k, v = operand(q, live_queries, q_descale), operand(k, seen, k_descale), operand(v, seen, v_descale)
    if qv is not None:
        q, k = torch.cat([q, operand(qv, live_queries, q_descale)], -1), torch.cat([k, v], -1)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    scores = q @ k.mT * scale
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[..., None, None] * ahead.abs()[:, None]).to(dtype)
    if bias is not None:
        scores = scores + bias.to(dtype)
    places = torch.meshgrid([torch.arange(n, device=q.device).int() for n in scores.shape], indexing="ij")
    if score_mod is not None:
        scores = score_mod(scores.clone(), *(index.clone() for index in places)).to(dtype)
    if mask_mod is not None:
        scores = scores.where(mask_mod(*places), -math.inf)
    if indices is not None:
        scores = scores + times[:, None].double().log().to(dtype)
    scores = scores.where(visible[:, None], -math.inf)
    if attention_chunk:
        j = places[3].long()
        scores = scores.where(j // attention_chunk == (j - ahead[:, None]) // attention_chunk, -math.inf)
    if attn_mask is not None:
        scores = scores.where(attn_mask != 0, -math.inf)

    sink = scores.new_full((heads,), -math.inf) if learnable_sink is None else learnable_sink.to(dtype)
    sink = sink[:, None, None].expand(batch, heads, queries, 1).where(live_queries[:, None, :, None], -math.inf)
    logits = torch.cat([scores, sink], -1)
    empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.where(~empty, 0)
    shares = logits.softmax(-1).where(~empty, 0)
    lse = logits.logsumexp(-1).where(~empty[..., 0], -math.inf)

    p, dropout = shares[..., :-1], 1.0
    if dropout_p:
        dropout = (random_bytes <= math.floor(255 * (1 - dropout_p))).to(dtype) / (1 - dropout_p)
    out = ((p * dropout) @ v).transpose(1, 2).where(live_queries[..., None, None], 0)
    return Result(out, lse, q, k, v, scale, scores, p, shares[..., -1:], dropout)


def philox(counter, key, rounds=7):
    """Philox4x32 (Salmon et al., 2011) on arrays of words."""
    low = np.uint64(2**32 - 1)
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    for n in range(rounds):
        k0, k1 = (
            np.uint64((word + n * step) % 2**32) for word, step in zip(key, (0x9E3779B9, 0xBB67AE85), strict=True)
        )
        x, y = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (y >> np.uint64(32)) ^ b ^ k0, y & low, (x >> np.uint64(32)) ^ d ^ k1, x & low
    return a, b, c, d


def random_bytes(rng_state, batch, heads, queries, keys):
    """Dropout's draws, (batch, heads, queries, keys), one Philox call for each."""
    seed, offset = (value % 2**64 for value in rng_state.tolist())
    stream, i, j = np.ogrid[: batch * heads, :queries, :keys]
    group_i, group_j = (x // 16 * 4 + x // 2 % 4 for x in (i, j))
    place_i, place_j = (x % 2 + x // 8 % 2 * 2 for x in (i, j))
    words = philox((group_j, group_i, stream, offset % 2**32), (seed % 2**32, (seed >> 32) ^ (offset >> 32)))
    drawn = np.choose(place_i, words).astype(np.int64) >> (8 * place_j) & 255
    return torch.from_numpy(drawn.astype(np.uint8)).view(batch, heads, queries, keys).to(rng_state.device)


def rotate(x, cos, sin, positions, interleaved):
    """Rotary embedding of (b, s, h, d) at `positions` (b, s), as a product of complex numbers."""
    width = 2 * cos.shape[1]
    turns = torch.complex(cos.double(), sin.double())[positions.long()][:, :, None]
    head, rest = x.double()[..., :width], x.double()[..., width:]
    axis = -1 if interleaved else -2
    turned = torch.complex(*head.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)) * turns
    return torch.cat([torch.stack([turned.real, turned.imag], axis).flatten(-2), rest], -1)
