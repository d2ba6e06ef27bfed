"""The Backend protocol on kernels. The binding runs a call that conforms; any other is made to conform here."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flash_ck import _C
from flash_ck.backends.kernels import conform
from flash_ck.backends.kernels.catalogue import Catalogue
from flash_ck.backends.kernels.devices import Device
from flash_ck.backends.protocol import Append, Gradients, Tangents
from flash_ck.call import Attention
from flash_ck.limits import MAX_SPLITS, padded_dim


class Kernels:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.arch = device.target.arch
        self._launcher = device.launcher(Catalogue(device))

    def forward(self, call: Attention, out: Tensor, lse: Tensor | None, random_bytes: Tensor | None) -> None:
        if self._launcher.forward(call, out, lse, random_bytes, False) or not out.numel():
            return
        if _has_no_sequences(call):
            _clear(random_bytes)
            return _fill_as_dead(out, lse)
        conform.check_dtype(call.q, self.device.target)
        call = conform.attention(call, forward=True)
        written = conform.writable(out, padded_dim(out.size(-1), call.k.itemsize))
        self._launcher.forward(call, written, lse, random_bytes, True)
        conform.copy_back(out, written)

    def backward(self, call: Attention, gradients: Gradients) -> None:
        if gradients.dcaptured:
            self._backward_with_captured(call, gradients)
        else:
            self._backward(call, gradients)
        if gradients.fine_delta and gradients.delta is not None:
            gain, magnified = gradients.delta.new_empty(()), gradients.out.new_empty(gradients.out.shape)
            self._launcher.fill(gain, _C.SUBNORMAL_GAIN, None)
            self.forward(call._replace(v_descale=gain, max_logits=False), magnified, None, None)
            self._launcher.refine_delta(gradients.out, magnified, gradients.dout, gradients.delta)

    def _backward_with_captured(self, call: Attention, gradients: Gradients) -> None:
        """The kernels add to fp32 sums."""
        buffers = gradients.dcaptured
        sums = [x if x is None or x.dtype == torch.float32 else gradients.lse.new_empty(x.shape) for x in buffers]
        for each in sums:
            if each is not None:
                self._launcher.fill(each, 0, None)
        self._backward(call, gradients._replace(dcaptured=sums))
        for buffer, each in zip(buffers, sums, strict=True):
            if buffer is not None and buffer is not each:
                self._launcher.fill(buffer, 0, each)

    def _backward(self, call: Attention, gradients: Gradients) -> None:
        if self._launcher.backward(call, gradients, False):
            return
        if _has_no_sequences(call) or not gradients.lse.numel():
            _clear(gradients.dq, gradients.dk, gradients.dv, gradients.dbias, gradients.delta)
            return
        conform.check_dtype(call.q, self.device.target)
        call = conform.attention(call, forward=False)
        head_dim, value_dim = call.q.size(-1), call.v.size(-1)
        written = gradients._replace(
            out=conform.readable(gradients.out, value_dim),
            dout=conform.readable(gradients.dout, value_dim),
            dq=conform.writable(gradients.dq, head_dim),
            dk=conform.writable(gradients.dk, head_dim),
            dv=conform.writable(gradients.dv, value_dim),
        )
        self._launcher.backward(call, written, True)
        conform.copy_back(gradients.dq, written.dq)
        conform.copy_back(gradients.dk, written.dk)
        conform.copy_back(gradients.dv, written.dv)

    def jvp(self, call: Attention, out: Tensor, lse: Tensor, tangents: Tangents) -> None:
        if _has_no_sequences(call) or not out.numel():
            _clear(tangents.out, tangents.lse)
            return _fill_as_dead(out, lse)
        conform.check_dtype(call.q, self.device.target)
        call = conform.attention(call, forward=False)
        head_dim, value_dim = call.q.size(-1), call.v.size(-1)
        inputs = zip(tangents[:3], (head_dim, head_dim, value_dim), strict=True)
        dq, dk, dv = (None if x is None else conform.readable(x, columns) for x, columns in inputs)
        written, dout = conform.writable(out, value_dim), conform.writable(tangents.out, value_dim)
        self._launcher.jvp(call, written, lse, tangents._replace(q=dq, k=dk, v=dv, out=dout))
        conform.copy_back(out, written)
        conform.copy_back(tangents.out, dout)

    def append(self, call: Append, rotated_q: Tensor | None) -> None:
        if not self._launcher.append(call, rotated_q):
            self._launcher.append(conform.indices(call), rotated_q)

    def combine(self, out_partial: Tensor, lse_partial: Tensor, out: Tensor, lse: Tensor) -> None:
        if not 1 <= out_partial.size(0) <= MAX_SPLITS:  # the op may be called by itself
            raise ValueError(f"out_partial must hold 1 to {MAX_SPLITS} partial results, got {out_partial.size(0)}")
        columns = -(-out.size(-1) // _C.COMBINE_COLUMNS) * _C.COMBINE_COLUMNS
        self._launcher.combine(conform.readable(out_partial.float(), columns), lse_partial.float(), out, lse)

    def sink_gradient(self, sink: Tensor, lse: Tensor, delta: Tensor, dsink: Tensor) -> None:
        conform.check_dtype(delta, self.device.target)
        self._launcher.sink_gradient(sink, lse, delta, dsink)

    def block_table(self, lists: Sequence[tuple[Tensor, Tensor]], table: Tensor) -> None:
        self._launcher.block_table(
            [(conform.index(counts), conform.index(indices)) for counts, indices in lists], table
        )


def _clear(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            tensor.zero_()


def _fill_as_dead(out: Tensor, lse: Tensor | None) -> None:
    _clear(out, lse)
    if lse is not None:
        (lse[::2] if lse.dim() == out.dim() else lse).fill_(-torch.inf)  # all but the remainder


def _has_no_sequences(call: Attention) -> bool:
    return call.cu_seqlens_q is not None and call.cu_seqlens_q.numel() == 1
