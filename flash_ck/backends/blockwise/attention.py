"""Online softmax over tiles, and its derivatives. The arithmetic is in the dtype of the LSE: fp32, or fp64."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ck.backends.blockwise import dropout
from flash_ck.backends.blockwise.sequence import KEY_TILE, Keys, Span, positions, spans, tiles
from flash_ck.backends.protocol import Gradients, Tangents, split_lse
from flash_ck.call import Attention
from flash_ck.limits import SCALED_GROUP, SCALED_VALUE_DIM
from flash_ck.mods import interpreter, program
from flash_ck.mods.expression import Node

# Below this an LSE is exact enough, and a backward pass gives the same bits with its remainder as without.
_COARSE_LSE = 256


def _exp_relative(x: Tensor, reference: Tensor) -> Tensor:
    """exp(x - reference), and 0 where both are -inf."""
    return (x - reference.masked_fill(reference == -math.inf, 0)).exp_()


def _operand(span: Span, tile: Tensor, descale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A tile of q, k or v as (batch, KV heads, tokens of all its heads, d)."""
    tile = _fold(span, tile.to(dtype))
    return tile if descale is None else tile * span.per_head(descale)


def _fold(span: Span, tile: Tensor) -> Tensor:
    """Stacks the rows of the query heads that share a KV head, so that keys are never repeated."""
    return tile.unflatten(1, (span.call.k.shape[-2], -1)).flatten(2, 3)


def _unfold(span: Span, tile: Tensor) -> Tensor:
    group = span.call.q.shape[-2] // span.call.k.shape[-2]
    return tile.unflatten(2, (group, -1)).flatten(1, 2)


def _evaluate(span: Span, results: Sequence[Node], scores: Tensor, queries: slice, keys: Keys) -> list[Tensor]:
    """Parts of the user's functions, on a tile."""
    tile = {"batch": span.batch, "head": slice(0, scores.shape[1]), "query": queries, "key": keys}
    arguments = {name: positions(part).view(-1, *[1] * (3 - axis)) for axis, (name, part) in enumerate(tile.items())}
    return interpreter.evaluate(results, arguments | {"score": scores}, span.call.captured)


def _modified(span: Span, scores: Tensor, queries: slice, keys: Keys) -> Tensor:
    mods = program.parse(span.call.mods)
    values = _evaluate(span, [x for x in (mods.score, mods.visible) if x is not None], scores, queries, keys)
    modified = scores if mods.score is None else values[0].expand_as(scores).clone()
    return modified if mods.visible is None else modified.masked_fill(~values[-1], -math.inf)


def _through_mod(span: Span, scores: Tensor, queries: slice, keys: Keys, dmodified: Tensor, sums: Gradients) -> Tensor:
    """Gives the gradient of the scores that `score_mod` was given, and adds to those of the tensors that it reads."""
    mods = program.parse(span.call.mods)
    if mods.slope is None:
        return dmodified

    def times(slope: Tensor) -> Tensor:
        return (dmodified * slope).masked_fill_(dmodified == 0, 0)  # a hidden score's slope may be anything

    for load, by_load in mods.reads.items():
        slope, *indices = _evaluate(span, [by_load, *load.operands], scores, queries, keys)
        gradient = sums.dcaptured[load.detail[0]]
        assert gradient is not None
        at = torch.broadcast_tensors(torch.tensor(0), *interpreter.positions_in(gradient, indices))
        gradient[None].index_put_(at, times(slope).sum_to_size(at[0].shape), accumulate=True)
    return times(_evaluate(span, [mods.slope], scores, queries, keys)[0])


def _scores(span: Span, q: Tensor, k: Tensor, queries: slice, keys: Keys) -> tuple[Tensor, Tensor | None, Tensor]:
    """A tile's masked scores, the tanh of its softcap, and the scores that its score_mod was given."""
    call = span.call
    scores, tanh = _unfold(span, q @ k.mT).mul_(call.scale), None
    if call.softcap:
        tanh = scores.div_(call.softcap).tanh_()
        scores = tanh * call.softcap

    left, right = call.window_left, call.window_right
    # A list of keys is one query's, and is within its band.
    crosses_left = isinstance(keys, slice) and 0 <= left < queries.stop - 1 + span.diagonal - keys.start
    crosses_right = isinstance(keys, slice) and 0 <= right < keys.stop - 1 - span.diagonal - queries.start
    if crosses_left or crosses_right or call.alibi_slopes is not None:
        ahead = positions(keys) - (positions(queries)[:, None] + span.diagonal)
    if call.alibi_slopes is not None:
        scores -= span.per_head(call.alibi_slopes) * ahead.abs().to(scores.dtype)
    if call.bias is not None:
        scores += span.at_scores(call.bias, queries, keys)
    unmodified = scores
    if call.mods:
        scores = _modified(span, scores, queries, keys)
    if call.attn_mask is not None:
        scores.masked_fill_(span.at_scores(call.attn_mask, queries, keys) == 0, -math.inf)
    if crosses_left:
        scores.masked_fill_(ahead < -left, -math.inf)
    if crosses_right:
        scores.masked_fill_(ahead > right, -math.inf)
    return scores, tanh, unmodified


def _keys_and_values(span: Span, keys: Keys, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As they are stored, but for scaled rows. With `qv`, a key begins with its values."""
    k, v = span.at_keys(span.call.k, keys), span.at_keys(span.call.v, keys)
    if span.call.scaled_rows:
        scale_bytes = 4 * SCALED_VALUE_DIM // SCALED_GROUP
        rest = k[..., SCALED_VALUE_DIM:].view(torch.uint8).flatten().clone().view(*k.shape[:-1], -1)  # now aligned
        scales, k = rest[..., :scale_bytes].view(torch.float32), rest[..., scale_bytes:].view(torch.bfloat16)
        v = v.to(dtype) * scales.repeat_interleave(SCALED_GROUP, -1)
    elif span.call.qv is None:
        return k, v
    return torch.cat([v.to(dtype), k.to(dtype)], -1), v


class _TangentSums:
    """A tile of queries' tangents, on their way through the online softmax."""

    def __init__(self, span: Span, queries: slice, tangents: Tangents, q: Tensor, out: Tensor) -> None:
        self.span, self.queries, self.tangents, self.q = span, queries, tangents, q
        self.dq = None if tangents.q is None else _operand(span, span.at_queries(tangents.q, queries), None, q.dtype)
        self.dout, self.dlse = torch.zeros_like(out), torch.zeros_like(out[..., :1])

    def at_keys(self, tangent: Tensor, keys: Keys) -> Tensor:
        return _operand(self.span, self.span.at_keys(tangent, keys), None, self.q.dtype)

    def of_scores(self, keys: Keys, k: Tensor, tanh: Tensor | None, unmodified: Tensor) -> Tensor:
        span, given, ds = self.span, self.tangents, torch.zeros_like(unmodified)
        if self.dq is not None:
            ds += _unfold(span, self.dq @ k.mT)
        if given.k is not None:
            ds += _unfold(span, self.q @ self.at_keys(given.k, keys).mT)
        ds *= span.call.scale if tanh is None else span.call.scale * (1 - tanh.square())
        if given.bias is not None:
            ds += span.at_scores(given.bias, self.queries, keys)
        if span.call.mods and (slope := program.parse(span.call.mods).slope) is not None:
            ds *= _evaluate(span, [slope], unmodified, self.queries, keys)[0]
        return ds

    def add(self, keys: Keys, v: Tensor, p: Tensor, ds: Tensor, kept: Tensor | int, rescale: Tensor) -> None:
        weighted = (p * ds).masked_fill_(p == 0, 0)  # a hidden score's tangent may be anything
        dout = _fold(self.span, weighted * kept) @ v
        if self.tangents.v is not None:
            dout += _fold(self.span, p * kept) @ self.at_keys(self.tangents.v, keys)
        self.dout = self.dout * rescale + _unfold(self.span, dout)
        self.dlse = self.dlse * rescale + weighted.sum(-1, keepdim=True)

    def store(self, out: Tensor, total: Tensor) -> None:
        self.span.at_queries(self.tangents.out, self.queries).copy_((self.dout - self.dlse * out) / total)
        self.span.at_scores(self.tangents.lse, self.queries).copy_((self.dlse / total).squeeze(-1))


def _attend(span: Span, queries: slice, dtype: torch.dtype, tangents: Tangents | None) -> tuple[Tensor, Tensor]:
    """A tile of out; and one of the LSE, stacked on its remainder and on the largest scores. It writes the tangents."""
    call = span.call
    q = span.at_queries(call.q, queries)
    out = q.new_zeros((*q.shape[:-1], call.v.shape[-1]), dtype=dtype)
    maximum = q.new_full((*q.shape[:-1], 1), -math.inf, dtype=dtype)
    largest = maximum.clone()
    if call.sink is not None:
        maximum.copy_(span.per_head(call.sink))
    total = _exp_relative(maximum, maximum)

    if call.qv is not None:
        q = torch.cat([span.at_queries(call.qv, queries).to(dtype), q.to(dtype)], -1)
    q = _operand(span, q, call.q_descale, dtype)
    sums = None if tangents is None else _TangentSums(span, queries, tangents, q, out)
    for keys in span.key_tiles(queries):
        k, v = _keys_and_values(span, keys, dtype)
        k, v = _operand(span, k, call.k_descale, dtype), _operand(span, v, call.v_descale, dtype)
        scores, tanh, unmodified = _scores(span, q, k, queries, keys)
        largest = torch.maximum(largest, scores.amax(-1, keepdim=True))
        previous, maximum = maximum, torch.maximum(maximum, largest)
        p, rescale = _exp_relative(scores, maximum), _exp_relative(previous, maximum)
        total = total * rescale + p.sum(-1, keepdim=True)
        kept = dropout.factors(span, queries, keys, dtype) if call.dropout_p else 1
        if sums is not None:
            sums.add(keys, v, p, sums.of_scores(keys, k, tanh, unmodified), kept, rescale)
        if call.dropout_p:
            p *= kept
        out = out * rescale + _unfold(span, _fold(span, p) @ v)
    lse = maximum + total.log()
    remainder = (maximum - lse + total.log()).masked_fill(total == 0, 0)
    total = total.masked_fill(total == 0, 1)
    out = out / total
    if sums is not None:
        sums.store(out, total)
    return out, torch.stack([lse, remainder, largest]).squeeze(-1)


def forward(
    call: Attention, out: Tensor, planes: Tensor, random_bytes: Tensor | None, tangents: Tangents | None = None
) -> None:
    out.zero_()
    if tangents is not None:
        tangents.out.zero_()
        tangents.lse.zero_()
    planes.fill_(-math.inf)[1].zero_()
    if random_bytes is not None:
        random_bytes.zero_()
    if planes.numel() == 0:
        return
    for span in spans(call):
        for queries in span.query_tiles():
            out_tile, plane_tiles = _attend(span, queries, planes.dtype, tangents)
            span.at_queries(out, queries).copy_(out_tile)
            for plane, tile in zip(planes, plane_tiles, strict=True):
                span.at_scores(plane, queries).copy_(tile)
            if random_bytes is not None:
                for keys in tiles(0, span.keys, KEY_TILE):
                    span.at_scores(random_bytes, queries, keys).copy_(dropout.random_bytes(span, queries, keys))


def _differentiate(span: Span, queries: slice, sums: Gradients) -> None:
    """Writes one query tile's dq and delta, and adds its share to dk, dv and dbias."""
    call, dtype = span.call, sums.lse.dtype
    dout = span.at_queries(sums.dout, queries).to(dtype)
    out = _attend(span, queries, dtype, None)[0] if sums.fine_delta else span.at_queries(sums.out, queries)
    delta = (dout * out).sum(-1)
    if sums.dlse is not None:
        delta -= span.at_scores(sums.dlse, queries)
    if sums.delta is not None:
        span.at_scores(sums.delta, queries).copy_(delta)
    lse, remainder = split_lse(call.q, sums.lse)
    lse, gain = span.at_scores(lse, queries)[..., None], None
    if remainder is not None:
        gain = span.at_scores(remainder, queries)[..., None].neg().exp().where(lse.abs() > _COARSE_LSE, 1)

    q, dout = _operand(span, span.at_queries(call.q, queries), None, dtype), _fold(span, dout)
    dq = torch.zeros_like(q)
    for keys in span.key_tiles(queries):
        k, v = (_operand(span, span.at_keys(tensor, keys), None, dtype) for tensor in (call.k, call.v))
        scores, tanh, unmodified = _scores(span, q, k, queries, keys)
        p = kept = _exp_relative(scores, lse) if gain is None else _exp_relative(scores, lse).mul_(gain)
        dp = _unfold(span, dout @ v.mT)
        if call.dropout_p:
            factors = dropout.factors(span, queries, keys, dtype)
            kept, dp = p * factors, dp * factors
        ds = dp.sub_(delta[..., None]).mul_(p)
        if call.mods:
            ds = _through_mod(span, unmodified, queries, keys, ds, sums)
        if sums.dbias is not None:
            dbias = span.at_scores(sums.dbias, queries, keys)
            dbias += ds.sum_to_size(dbias.shape)
        if tanh is not None:
            ds *= 1 - tanh.square()
        ds = _fold(span, ds.mul_(call.scale))
        dq += ds @ k
        span.at_keys(sums.dk, keys).add_(ds.mT @ q)
        span.at_keys(sums.dv, keys).add_(_fold(span, kept).mT @ dout)
    span.at_queries(sums.dq, queries).copy_(_unfold(span, dq))


def backward(call: Attention, gradients: Gradients) -> None:
    summed = {name: buffer for name in ("dk", "dv", "dbias") if (buffer := getattr(gradients, name)) is not None}
    wide: dict[str, Any] = {name: gradients.lse.new_zeros(buffer.shape) for name, buffer in summed.items()}
    dcaptured = [x if x is None else gradients.lse.new_zeros(x.shape) for x in gradients.dcaptured]
    sums = gradients._replace(**wide, dcaptured=dcaptured)
    gradients.dq.zero_()
    if gradients.delta is not None:
        gradients.delta.zero_()
    if gradients.lse.numel():
        for span in spans(call):
            for queries in span.query_tiles():
                _differentiate(span, queries, sums)
    for name, buffer in summed.items():
        buffer.copy_(wide[name])
    for buffer, total in zip(gradients.dcaptured, dcaptured, strict=True):
        if buffer is not None and total is not None:
            buffer.copy_(total)
