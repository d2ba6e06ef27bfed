"""`torch.vmap` over the ops: the samples join the batch, or the heads, of one call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flash_ck.mods import program
from flash_ck.ops import attention
from flash_ck.ops.combine import combine
from flash_ck.ops.library import Op
from flash_ck.ops.sink import sink_gradient

Arguments = dict[str, Any]  # an op's, by name
Run = Callable[[Arguments], Sequence[Tensor]]
Mapped = tuple[tuple[Tensor, ...], tuple[int | None, ...]]  # results, and the axis of each that holds the samples

# Results are laid out like the tensors of these names.
FORWARD_RESULTS = ("out", "lse", "bias")
JVP_RESULTS = ("out", "lse", "out", "lse")
_BACKWARD_RESULTS = ("q", "k", "v", "bias", "lse")

_QUERIES, _KEYS = ("q", "dq", "qv", "out", "dout"), ("k", "v", "dk", "dv")
_ROWS, _SCORES, _SINKS = ("lse", "dlse"), ("bias", "dbias", "attn_mask"), ("sink", "dsink")
_DESCALES = ("q_descale", "k_descale", "v_descale")
_PER_SEQUENCE = ("seqused_q", "seqused_k", "leftpad_k", "cache_batch_idx")
_INDICES = (*_PER_SEQUENCE, "block_table", "cu_seqlens_q", "cu_seqlens_k", "indices")


def _axes(*groups: tuple[Sequence[str], int, int]) -> dict[str, tuple[int, int]]:
    return {name: (axis, size) for names, axis, size in groups for name in names}


class _Samples:
    """The arguments of `count` calls. A tensor that is `mapped` has the samples on its first axis."""

    def __init__(self, count: int, arguments: Arguments, dims: Arguments) -> None:
        self.count = count
        self.mapped = {name for name, x in arguments.items() if isinstance(x, Tensor) and dims[name] is not None}
        self.mapped_slots = [slot for slot, dim in enumerate(dims["captured"]) if dim is not None]
        self.arguments = arguments | {name: arguments[name].movedim(dims[name], 0) for name in self.mapped}
        pairs = zip(arguments["captured"], dims["captured"], strict=True)
        self.arguments["captured"] = [x if dim is None else x.movedim(dim, 0) for x, dim in pairs]
        # Only the batch has lengths of its own, and only a head has a sink.
        self.joins_heads = not self.mapped.isdisjoint(_SINKS)
        self.renumbers = bool(self.mapped_slots) or program.reads(arguments["mods"], self.index)

    @property
    def index(self) -> str:
        return "head" if self.joins_heads else "batch"

    def each(self, name: str) -> Tensor:
        x = self.arguments[name]
        return x if name in self.mapped else x.expand(self.count, *x.shape)

    def one(self, sample: int) -> Arguments:
        captured = [x[sample] if slot in self.mapped_slots else x for slot, x in enumerate(self.arguments["captured"])]
        return self.arguments | {name: self.arguments[name][sample] for name in self.mapped} | {"captured": captured}

    def can_join(self) -> bool:
        """Both passes must decide alike, or their dropout would differ."""
        captured = self.arguments["captured"]
        if self.arguments["rng_state"] is not None and "rng_state" not in self.mapped:
            return False  # the samples share their draws, and no two heads of one call do
        if self.joins_heads and not self.mapped.isdisjoint(_INDICES):
            return False
        has_room = all(captured[slot].dim() <= program.MAX_AXES for slot in self.mapped_slots)
        slots = len(captured) + bool(self.arguments.get("attention_chunk"))
        return not self.renumbers or (has_room and slots < program.MAX_TENSORS)

    def batch(self) -> int:
        if self.arguments["cu_seqlens_q"] is None:
            return self.each("q").shape[1]
        return self.each("cu_seqlens_q").shape[1] - 1

    def axes(self) -> dict[str, tuple[int, int]]:
        """For each tensor, the axis that the samples join, counted from the end, and one sample's size along it."""
        q, k = self.each("q").shape, self.each("k").shape
        if self.joins_heads:
            by_head = (_QUERIES + _ROWS, -2, q[-2]), (_SCORES, -3, q[-2]), (("alibi_slopes", *_SINKS), -1, q[-2])
            return _axes(*by_head, (_KEYS, -2, k[-2]), (_DESCALES, -1, k[-2]))
        batch, is_dense = self.batch(), self.arguments["cu_seqlens_q"] is None
        out_axis, lse_axis, bias_axis = (-4, -3, -4) if is_dense else (-3, -1, -2)
        by_query = (_QUERIES, out_axis, q[1]), (_ROWS, lse_axis, q[1]), (_SCORES, bias_axis, q[1])
        by_sequence = (_PER_SEQUENCE, -1, batch), (("alibi_slopes", "block_table", *_DESCALES), -2, batch)
        return _axes(*by_query, *by_sequence, (("indices",), out_axis + 1, q[1]), (_KEYS, 1 - len(k), k[1]))

    def is_shared(self, name: str, axis: int) -> bool:
        """Whether a tensor broadcasts over the samples as it is."""
        x = self.arguments[name]
        if name in self.mapped or (name == "bias" and self.arguments.get("with_dbias")):
            return False
        return x.dim() < -axis or (name in _SCORES + _DESCALES and x.shape[axis] == 1)

    def joined(self) -> Arguments:
        """The one call."""
        joined, axes = dict(self.arguments), self.axes()
        for name, (axis, size) in axes.items():
            if name not in _KEYS and joined.get(name) is not None and not self.is_shared(name, axis):
                joined[name] = _joined(self.each(name), axis, size)
        if self.joins_heads or not self.shares_keys(joined):
            joined |= {name: _joined(self.each(name), *axes[name]) for name in _KEYS if joined.get(name) is not None}
            if not self.joins_heads:
                self.find_own_keys(joined)
        if not self.joins_heads:
            self.join_offsets(joined, "q")
            self.join_offsets(joined, "k")
        if joined["rng_state"] is not None:
            joined["rng_state"] = joined["rng_state"].sum(0)  # one seed will do: each head of a call has its own draws
        if self.renumbers:
            self.renumber(joined, axes["q"][1] if self.joins_heads else self.batch())
        return joined

    def starts(self, step: int, like: Tensor) -> Tensor:
        return torch.arange(self.count, dtype=like.dtype, device=like.device)[:, None] * step

    def shares_keys(self, joined: Arguments) -> bool:
        """Points all samples at one cache, if they have one. Such a call has no backward pass."""
        if not self.mapped.isdisjoint(_KEYS):
            return False
        is_inference = not (torch.is_grad_enabled() or "dout" in joined or "dq" in joined or joined["dropout_p"])
        is_indirect = joined["block_table"] is not None or joined["cache_batch_idx"] is not None
        if is_inference and not is_indirect and joined["cu_seqlens_k"] is None:
            entries = torch.arange(self.batch(), dtype=torch.int32, device=joined["q"].device)
            joined["cache_batch_idx"], is_indirect = entries.repeat(self.count), True
        return is_indirect

    def find_own_keys(self, joined: Arguments) -> None:
        """Each sample's pages, or cache entries, now come after those of the samples before it."""
        for name in ("block_table", "cache_batch_idx"):
            if (index := joined[name]) is not None:
                shifted = self.each(name).flatten(1) + self.starts(self.each("k").shape[1], index)
                joined[name] = shifted.view(index.shape)

    def join_offsets(self, joined: Arguments, side: str) -> None:
        """A sample's last sequence takes in the dead tokens after it, and `seqused` leaves them out again."""
        name, used = f"cu_seqlens_{side}", f"seqused_{side}"
        if joined[name] is None:
            return
        offsets = self.each(name)
        if joined[used] is None:
            joined[used] = offsets.diff().flatten()
        if side == "k" and joined["block_table"] is not None:
            joined[name] = None
            return
        tokens = self.each(side).shape[1]
        end = offsets.new_full((1,), self.count * tokens if self.batch() else 0)
        joined[name] = torch.cat([(offsets[:, :-1] + self.starts(tokens, offsets)).flatten(), end])

    def renumber(self, joined: Arguments, size: int) -> None:
        """The mods look up their sample, and their place within it. So no size is compiled in."""
        captured = joined["captured"]
        places = torch.arange(max(self.count * size, 1), dtype=torch.int32, device=joined["q"].device)
        joined["mods"] = program.for_samples(joined["mods"], self.index, len(captured), self.mapped_slots)
        joined["captured"] = [*captured, torch.stack([places // max(size, 1), places % max(size, 1)])]


def _joined(x: Tensor, axis: int, size: int) -> Tensor:
    """Merges the first axis into `axis`, which is broadcast to `size` first. A view, where the strides allow it."""
    while x.dim() <= -axis:
        x = x.unsqueeze(1)
    x = x.movedim(0, axis - 1)
    return x.expand(*x.shape[:axis], size, *x.shape[x.dim() + axis + 1 :]).flatten(axis - 1, axis)


def over_samples(count: int, arguments: Arguments, dims: Arguments, run: Run, layouts: Sequence[str]) -> Mapped:
    """The rule of an attention op. `dims` says which axis of each argument holds the samples."""
    samples = _Samples(count, arguments, dims)
    if count and not samples.can_join():
        each = [run(samples.one(sample)) for sample in range(count)]
        return tuple(map(torch.stack, zip(*each, strict=True))), (0,) * len(layouts)

    axes, results, result_dims = samples.axes(), [], []
    for name, x in zip(layouts, run(samples.joined()), strict=True):
        is_absent, (axis, size) = x.dim() == 1, axes[name]
        if not is_absent:
            x = x.unflatten(axis, (count, size))
            if name == "bias" and arguments.get("with_dbias") and samples.each(name).shape[axis] == 1:
                x = x.sum(axis, keepdim=True)
        results.append(x)
        result_dims.append(None if is_absent else x.dim() + axis - 1)
    return tuple(results), tuple(result_dims)


def _rule(op: Op, layouts: Sequence[str], info: Any, in_dims: Sequence[Any], *values: Any) -> Mapped:
    arguments, dims = (dict(zip(op.names, x, strict=False)) for x in (values, in_dims))
    return over_samples(info.batch_size, arguments, dims, lambda given: op.op(*given.values()), layouts)


def _samples_first(count: int, tensors: Sequence[Tensor], dims: Sequence[int | None]) -> list[Tensor]:
    return [
        x.expand(count, *x.shape) if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, dims, strict=True)
    ]


def _sink_rule(info: Any, in_dims: Sequence[int | None], *tensors: Tensor) -> tuple[Tensor, int]:
    sink, lse, delta = _samples_first(info.batch_size, tensors, in_dims)
    heads = sink.shape[1]
    return sink_gradient(sink.flatten(), _joined(lse, -2, heads), _joined(delta, -2, heads)).view(sink.shape), 0


def _combine_rule(info: Any, in_dims: Sequence[int | None], *parts: Tensor) -> Mapped:
    out, lse = _samples_first(info.batch_size, parts, in_dims)
    batch = out.shape[2]
    results = combine(_joined(out, -4, batch), _joined(lse, -3, batch))
    return tuple(x.unflatten(0, (info.batch_size, batch)) for x in results), (0, 0)


def _refuse(written: str, *_: Any) -> None:
    raise NotImplementedError(f"flash_ck does not support vmap over a call that writes to {written}")


attention.forward.op.register_vmap(partial(_rule, attention.forward, FORWARD_RESULTS))
attention.backward.op.register_vmap(partial(_rule, attention.backward, _BACKWARD_RESULTS))
attention.jvp.op.register_vmap(partial(_rule, attention.jvp, JVP_RESULTS))
attention.forward_into.op.register_vmap(partial(_refuse, "out"))
attention.append_forward.op.register_vmap(partial(_refuse, "a cache"))
combine.register_vmap(_combine_rule)
sink_gradient.register_vmap(_sink_rule)
