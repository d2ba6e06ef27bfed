"""The forward and backward passes on their own, for callers that keep the graph: ring attention, and PyTorch's SDPA."""

from typing import Any

import torch
from torch import Tensor

from flash_ck import checks
from flash_ck.call import Attention, Request, replaced
from flash_ck.interface.dispatch import checked
from flash_ck.ops import attention, bounds, library, overlap
from flash_ck.ops.seed import draw_rng_state

# dropout_p, softmax_scale, causal, the window's left and right, softcap and alibi_slopes.
Options = tuple[float, float | None, bool, int | None, int | None, float | None, Tensor | None]
# cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k.
Lengths = tuple[Tensor, Tensor | None, int | Tensor, int | Tensor]


def call_of(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    lengths: Lengths | None = None,
    *,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    num_splits: int = 0,
    diagonal: str = "bottom_right",
    bias: Tensor | None = None,
) -> Attention:
    """Checked, but with no seed for dropout yet. Autocast does not apply, so both passes see the same dtypes."""
    dropout_p, scale, causal, left, right, softcap, alibi_slopes = options
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = lengths or (None, None, 0, 0)
    request = Request(
        "varlen" if lengths else "dense", q, k, v, scale, causal, (left, right), softcap, alibi_slopes, dropout_p,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k,
        seqused_k=seqused_k, leftpad_k=leftpad_k, block_table=block_table, num_splits=num_splits,
        diagonal=diagonal, bias=bias,
    )  # fmt: skip
    return checked(request, casts=False)[0]


def forward(
    call: Attention, with_random_bytes: bool = False, out: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """out, the LSE, dropout's bytes and its seed. `out` is filled, if it is given."""
    q = call.q
    if out is not None:
        checks.out(out, q, call.v)
    if call.dropout_p:
        call = replaced(call, rng_state=draw_rng_state(q))
    flags = (False, bool(with_random_bytes and call.dropout_p), False)
    if library.is_observed(call, (out,)):
        library.prepare_to_write(out)
        with torch.no_grad():
            result, lse, random_bytes = attention.forward(call, *flags)
            out = result if out is None else out.copy_(result)
    else:
        out, lse, random_bytes = attention.run_forward(call, *flags, out)
    random_bytes = q.new_empty(0, dtype=torch.uint8) if random_bytes is None else random_bytes
    return out, lse, random_bytes, q.new_empty(2, dtype=torch.int64) if call.rng_state is None else call.rng_state


def check_results(call: Attention, out: Tensor, lse: Tensor, dout: Tensor) -> None:
    """Those that a caller hands to the backward pass."""
    q = call.q
    checks.tensor("k", call.k, checks.FLOAT_OR_DOUBLE, q.device)
    for name, tensor in (("out", out), ("dout", dout)):
        checks.shaped(name, tensor, (q.dtype,), q.device, (*q.shape[:-1], call.v.shape[-1]))
    checks.shaped("softmax_lse", lse, (checks.lse_dtype(q),), q.device, checks.lse_shape(q))


def backward(
    call: Attention,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    into: tuple[Tensor | None, Tensor | None, Tensor | None],
    rng_state: Tensor | None,
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dq, dk, dv and delta. It trusts `out` and `lse`, which may come from more keys than the call has."""
    q, inputs = call.q, (call.q, call.k, call.v)
    check_results(call, out, lse, dout)
    buffers: Any = tuple(x.new_empty(x.shape) if dx is None else dx for x, dx in zip(inputs, into, strict=True))
    for name, x, dx in zip(("dq", "dk", "dv"), inputs, buffers, strict=True):
        checks.shaped(name, dx, (x.dtype,), x.device, x.shape)
    if call.dropout_p:
        if rng_state is None:
            raise ValueError("rng_state must be the forward pass's when dropout_p is above 0, but it is None")
        checks.shaped("rng_state", rng_state, (torch.int64,), q.device, (2,))
        call = replaced(call, rng_state=rng_state)

    arguments = (out, lse, dout, None, bool(deterministic), False, False)
    with torch.no_grad():
        if library.is_observed(call, (out, lse, dout, *buffers)):
            library.prepare_to_write(*into)
            *gradients, _, delta = attention.backward(call, *arguments)
        else:
            bounds.check_values(call)
            overlap.check_apart({"dq": buffers[0], "dk": buffers[1], "dv": buffers[2]})
            # A caller may reuse the memory of an input, which has to be read first.
            reuses = any(overlap.share(dx, x) for dx in buffers for x in (*inputs, out, lse, dout))
            *gradients, _, delta = attention.run_backward(call, *arguments, None if reuses else buffers)
        for buffer, gradient in zip(buffers, gradients, strict=True):
            if buffer is not gradient:
                buffer.copy_(gradient)
    return buffers[0], buffers[1], buffers[2], delta
