"""The Backend protocol on kernels. A call whose shapes were seen before costs one look-up and one launch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_ck.backends.calls import SCALARS, Append, Attention, Gradients
from flash_ck.backends.kernels import backward, choice, conform
from flash_ck.backends.kernels.append import plan_append
from flash_ck.backends.kernels.combine import plan_given_combine
from flash_ck.backends.kernels.devices import Device
from flash_ck.backends.kernels.forward import plan_forward
from flash_ck.backends.kernels.plan import Plan, Planner
from flash_ck.limits import MAX_SPLITS
from flash_ck.rtc import helpers

_MAX_PLANS = 4096  # varlen training meets new shapes at every step, and a plan is a few KiB


_Parts = tuple[tuple[Any, ...], tuple[Tensor | None, ...]]  # a call's scalars, and its tensors


def _forward_parts(call: Attention, *outputs: Tensor | None) -> _Parts:
    fields: Any = call
    return fields[SCALARS], fields[: SCALARS.start] + fields[SCALARS.stop : -1] + (*call.captured, *outputs)


def _backward_parts(call: Attention, gradients: Gradients) -> _Parts:
    scalars, tensors = _forward_parts(call, *gradients[:-1])
    return (*scalars, gradients.deterministic), tensors


def _any_parts(call: tuple[Any, ...], *outputs: Tensor | None) -> _Parts:
    scalars = tuple(value for value in call if type(value) is bool)
    return scalars, (*(value for value in call if type(value) is not bool), *outputs)


def _key(scalars: tuple[Any, ...], slots: tuple[Tensor | None, ...]) -> tuple[tuple[Any, ...], list[Tensor]]:
    """All that a plan depends on, and the tensors that are present."""
    key: list[Any] = [choice.settings(), scalars, len(slots)]
    tensors = []
    for slot, tensor in enumerate(slots):
        if tensor is not None:
            tensors.append(tensor)
            key += slot, tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() & 15
    return tuple(key), tensors


def _distinct(value: Any) -> Any:
    """A plan finds a tensor by its identity, and must not tie two arguments because one call gave the same for both."""
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, Attention | Append | Gradients):
        return type(value)(*map(_distinct, value))
    return [tensor.detach() for tensor in value] if isinstance(value, list | tuple) else value


class Kernels:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.arch = device.target.arch
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def _replay(self, parts: _Parts) -> bool:
        """Only calls that conform have plans, so one that has a plan needs no further look."""
        key, tensors = _key(*parts)
        plan = self._plans.get(key)
        if plan is not None:
            plan.run(tensors)
        return plan is not None

    def _run(self, make_plan: Callable[..., None], parts_of: Callable[..., _Parts], *arguments: Any) -> None:
        if self._replay(parts_of(*arguments)):
            return
        arguments = tuple(map(_distinct, arguments))
        key, tensors = _key(*parts_of(*arguments))
        planner = Planner(self.device, tensors)
        make_plan(planner, *arguments)
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        plan = self._plans[key] = planner.finish()
        plan.run(tensors)

    def forward(
        self, call: Attention, out: Tensor, lse: Tensor, lse_remainder: Tensor | None, random_bytes: Tensor | None
    ) -> None:
        if self._replay(_forward_parts(call, out, lse, lse_remainder, random_bytes)) or not lse.numel():
            return
        if _has_no_sequences(call):
            _clear(out, lse_remainder, random_bytes)
            lse.fill_(-torch.inf)
            return
        conform.check_dtype(call.q, self.device.target)
        call = conform.attention(call, forward=True)
        written = conform.writable(out, conform.padded_dim(out.size(-1), call.k.itemsize))
        self._run(plan_forward, _forward_parts, call, written, lse, lse_remainder, random_bytes)
        conform.copy_back(out, written)

    def backward(self, call: Attention, gradients: Gradients) -> None:
        if gradients.deterministic and call.cu_seqlens_q is not None and call.cu_seqlens_k is not None:
            # Offsets that are out of order could leave a block waiting for one that does not exist.
            call = call._replace(
                cu_seqlens_q=call.cu_seqlens_q.cummax(0).values, cu_seqlens_k=call.cu_seqlens_k.cummax(0).values
            )
        if gradients.dbias is None and self._replay(_backward_parts(call, gradients)):
            return
        if _has_no_sequences(call) or not gradients.lse.numel():
            _clear(gradients.dq, gradients.dk, gradients.dv, gradients.dbias, gradients.delta)
            return
        conform.check_dtype(call.q, self.device.target)
        call = conform.attention(call, forward=False)
        head_dim, value_dim = call.q.size(-1), call.v.size(-1)
        splits = backward.choose_head_splits(call, self.device.units)
        if splits > 1:
            dk, dv = (t.new_empty(splits, *t.shape, dtype=torch.float32) for t in (call.k, call.v))
        else:
            dk, dv = conform.writable(gradients.dk, head_dim), conform.writable(gradients.dv, value_dim)
        call, dbias = _bias_gradient_buffer(call, gradients)
        written = gradients._replace(
            out=conform.readable(gradients.out, value_dim),
            dout=conform.readable(gradients.dout, value_dim),
            dq=conform.writable(gradients.dq, head_dim),
            dk=dk,
            dv=dv,
            dbias=dbias,
        )
        self._run(backward.plan_backward, _backward_parts, call, written)
        conform.copy_back(gradients.dq, written.dq)
        conform.copy_back(gradients.dk, dk.sum(0) if splits > 1 else dk)
        conform.copy_back(gradients.dv, dv.sum(0) if splits > 1 else dv)
        if gradients.dbias is not None and dbias is not None and dbias is not gradients.dbias:
            gradients.dbias.copy_(dbias.sum_to_size(gradients.dbias.shape))

    def append(self, call: Append, rotated_q: Tensor | None) -> None:
        if not self._replay(_any_parts(call, rotated_q)):
            if call.q is not None:
                conform.check_dtype(call.q, self.device.target)
            self._run(plan_append, _any_parts, conform.indices(call), rotated_q)

    def combine(self, out_partial: Tensor, lse_partial: Tensor, out: Tensor, lse: Tensor) -> None:
        if not 1 <= out_partial.size(0) <= MAX_SPLITS:  # the op may be called by itself
            raise ValueError(f"out_partial must hold 1 to {MAX_SPLITS} partial results, got {out_partial.size(0)}")
        columns = -(-out.size(-1) // helpers.COMBINE_CELL) * helpers.COMBINE_CELL
        self._run(
            plan_given_combine,
            _any_parts,
            (conform.readable(out_partial.float(), columns), lse_partial.float()),
            out,
            lse,
        )


def _clear(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            tensor.zero_()


def _has_no_sequences(call: Attention) -> bool:
    return call.cu_seqlens_q is not None and call.cu_seqlens_q.numel() == 1


def _bias_gradient_buffer(call: Attention, gradients: Gradients) -> tuple[Attention, Tensor | None]:
    """The kernels skip what the band hides, so the buffer starts as zeros."""
    if call.bias is None or gradients.dbias is None:
        return call, None
    full = backward.scores_shape(call)
    if call.bias.shape == full:
        return call, gradients.dbias.zero_()
    if gradients.deterministic:
        # Atomic additions have no order, so each score gets an element of its own, to be summed afterwards.
        return call._replace(bias=call.bias.expand(full)), call.bias.new_zeros(full)
    return call, torch.zeros_like(gradients.dbias, dtype=torch.float32)
