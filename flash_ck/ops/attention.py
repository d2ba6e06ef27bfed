"""The attention ops. Each fake kernel is the allocation that its real kernel starts with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ck import backends
from flash_ck.backends.protocol import Append, Gradients, Tangents, sink_weights
from flash_ck.call import Attention, check_backward, check_jvp, replaced
from flash_ck.checks import lse_dtype, lse_shape, output_dtype
from flash_ck.mods import program
from flash_ck.ops import bounds, chunks, overlap
from flash_ck.ops.library import Op

Buffers = tuple[Tensor, Tensor, Tensor]


def _allocate_lse(q: Tensor, *leading: int) -> Tensor:
    return q.new_empty(*leading, *lse_shape(q), dtype=lse_dtype(q))  # a tuple of sizes is slower to parse


def _allocate_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)  # a microsecond less than `new_empty`


def _allocate_out(q: Tensor, v: Tensor) -> Tensor:
    shape, value_dim = q.shape, v.shape[-1]
    if type(value_dim) is int and shape[-1] == value_dim and q.itemsize > 1:
        return _allocate_like(q)
    return q.new_empty((*shape[:-1], value_dim), dtype=output_dtype(q))


def _allocate_forward(
    call: Attention,
    deterministic: bool = False,
    with_random_bytes: bool = False,
    with_remainder: bool = False,
    into: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    q = call.q
    out = _allocate_out(q, call.v) if into is None else into
    lse = _allocate_lse(q, 3) if call.max_logits else _allocate_lse(q, 2) if with_remainder else _allocate_lse(q)
    if not with_random_bytes:
        return out, lse, None
    keys = call.k.shape[1] if call.cu_seqlens_q is None else call.max_seqlen_k
    return out, lse, q.new_empty((*lse_shape(q), keys), dtype=torch.uint8)


def run_forward(
    call: Attention,
    deterministic: bool = False,
    with_random_bytes: bool = False,
    with_remainder: bool = False,
    into: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Gives out, the LSE and dropout's bytes. `deterministic` is only on its way to the backward pass.

    `with_remainder` stacks the LSE on what its rounding lost, which the backward pass needs: -1e9 + log(n) is -1e9.
    """
    bounds.check_values(call, with_random_bytes)
    if into is not None:
        overlap.check_written("out", into, call)
    out, lse, random_bytes = _allocate_forward(call, deterministic, with_random_bytes, with_remainder, into)
    backends.select(call.q).forward(chunks.as_mask(call), out, lse, random_bytes)
    return out, lse, random_bytes


def run_for_out(call: Attention, into: Tensor | None = None) -> Tensor:
    """`run_forward` for a caller who wants nothing else, and would pay a sixth more for an LSE."""
    bounds.check_values(call)
    if into is not None:
        overlap.check_written("out", into, call)
    out = _allocate_out(call.q, call.v) if into is None else into
    backends.select(call.q).forward(chunks.as_mask(call), out, None, None)
    return out


forward = Op(
    "forward",
    {"deterministic": "bool", "with_random_bytes": "bool", "with_remainder": "bool"},
    "(Tensor, Tensor, Tensor)",
    run_forward,
    _allocate_forward,
)


def run_forward_into(call: Attention, out: Tensor) -> None:
    run_for_out(call, out)


forward_into = Op("forward_into", {"out": "Tensor"}, "()", run_forward_into, lambda *_: None, mutates=("out",))


def run_append_forward(
    call: Attention,
    new_k: Tensor,
    new_v: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    cu_seqlens_k_new: Tensor | None,
    rotary_seqlens: Tensor | None,
    with_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Appends to the caches `call.k` and `call.v`, then attends. As one op, it checks both before it writes.

    A `new_v` that has no columns stands for none.
    """
    shares_values = overlap.is_leading_columns(call.v, call.k)
    if not (shares_values or new_v.shape[-1]):
        raise ValueError("k and v must be given together, unless v_cache is a view of k_cache's leading columns")
    overlap.check_not_expanded("k_cache", call.k)
    overlap.check_not_expanded("v_cache", call.v)
    out, lse = _allocate_out(call.q, call.v), _allocate_lse(call.q) if with_lse else None
    backend = backends.select(call.q)
    rotated_q = None if cos is None else call.q.new_empty(*call.q.shape)
    ends = None if cu_seqlens_k_new is None else call.q.new_empty(len(cu_seqlens_k_new) - 1, dtype=torch.int32)
    append = Append(
        k_cache=call.k,
        v_cache=call.v,
        k=new_k,
        v=None if shares_values else new_v,
        cache_seqlens=call.seqused_k,
        cache_batch_idx=call.cache_batch_idx,
        block_table=call.block_table,
        k_descale=call.k_descale,
        v_descale=call.v_descale,
        rotary_cos=cos,
        rotary_sin=sin,
        rotary_interleaved=interleaved,
        q=call.q,
        queries_advance=bounds.queries_advance(call),
        cu_seqlens_q=call.cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        rotary_seqlens=rotary_seqlens,
        ends=ends,
    )
    bounds.check_values(call, append=append)
    backend.append(append, rotated_q)
    if ends is not None:
        call = replaced(call, seqused_k=ends)
    call = chunks.as_mask(call)
    backend.forward(call if rotated_q is None else Attention(rotated_q, *call[1:]), out, lse, None)
    return out, lse


append_forward = Op(
    "append_forward",
    {
        "new_k": "Tensor",
        "new_v": "Tensor",
        "rotary_cos": "Tensor?",
        "rotary_sin": "Tensor?",
        "interleaved": "bool",
        "cu_seqlens_k_new": "Tensor?",
        "rotary_seqlens": "Tensor?",
    },
    "(Tensor, Tensor)",
    run_append_forward,
    lambda call, *_: _allocate_forward(call)[:2],
    mutates=("k", "v"),
)


def _allocate_backward(
    call: Attention, with_dbias: bool, into: Buffers | None = None, with_delta: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Any]:
    check_backward(call)
    dq, dk, dv = into or (_allocate_like(call.q), _allocate_like(call.k), _allocate_like(call.v))
    dbias = _allocate_like(call.bias) if with_dbias and call.bias is not None else None
    return dq, dk, dv, dbias, _allocate_lse(call.q) if with_delta else None


def run_backward(
    call: Attention,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    deterministic: bool,
    with_dbias: bool,
    fine_delta: bool,
    into: Buffers | None = None,
    with_delta: bool = True,
    dcaptured: Sequence[Tensor | None] = (),
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Any]:
    """Gives dq, dk, dv, dbias and delta. The first three are written to `into`, if that is given.

    `lse` may be stacked on its remainder. A sink's gradient needs a `fine_delta`.
    """
    fine_delta = fine_delta and out.dtype == torch.float16  # no other dtype is subnormal in practice
    dq, dk, dv, dbias, delta = _allocate_backward(call, with_dbias, into, with_delta)
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    if call.mods and program.parse(call.mods).trained:
        if deterministic:
            raise ValueError("deterministic must be False if a tensor that score_mod captures needs a gradient")
        if not dcaptured:
            raise ValueError("mods must ask for no gradients in this op")
    gradients = Gradients(out, lse, dout, dlse, dq, dk, dv, dbias, delta, deterministic, fine_delta, dcaptured)
    backends.select(call.q).backward(chunks.as_mask(call), gradients)
    return dq, dk, dv, dbias, delta


_BACKWARD_ARGUMENTS = {
    "out": "Tensor",
    "lse": "Tensor",
    "dout": "Tensor",
    "dlse": "Tensor?",
    "deterministic": "bool",
    "with_dbias": "bool",
    "fine_delta": "bool",
}


def _fake_backward(call: Attention, *arguments: Any) -> tuple[Any, ...]:
    return _allocate_backward(call, dict(zip(_BACKWARD_ARGUMENTS, arguments, strict=True))["with_dbias"])


backward = Op("backward", _BACKWARD_ARGUMENTS, "(Tensor, Tensor, Tensor, Tensor, Tensor)", run_backward, _fake_backward)


def _allocate_captured(call: Attention) -> list[Tensor]:
    return [_allocate_like(call.captured[slot]) for slot in program.parse(call.mods).trained]


def by_slot(call: Attention, gradients: Sequence[Tensor]) -> list[Tensor | None]:
    """Those of the captured tensors that the mods name, with None for each of the others."""
    named = dict(zip(program.parse(call.mods).trained, gradients, strict=True))
    return list(map(named.get, range(len(call.captured))))


def _run_backward_with_captured(call: Attention, *arguments: Any) -> tuple[Any, ...]:
    dcaptured = _allocate_captured(call)
    return *run_backward(call, *arguments, dcaptured=by_slot(call, dcaptured)), dcaptured  # type: ignore[misc]


backward_with_captured = Op(
    "backward_with_captured",
    _BACKWARD_ARGUMENTS,
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor[])",
    _run_backward_with_captured,
    lambda call, *arguments: (*_fake_backward(call, *arguments), _allocate_captured(call)),
)


DIFFERENTIABLE = ("q", "k", "v", "bias", "sink")


def _allocate_jvp(call: Attention, *tangents: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check_jvp(call, dict(zip(DIFFERENTIABLE, tangents, strict=True)))
    out, lse, _ = _allocate_forward(call, with_remainder=True)
    return out, lse, _allocate_like(out), _allocate_lse(call.q)


def _run_jvp(call: Attention, *tangents: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives out and the stacked LSE, then the tangents of out and of the LSE itself."""
    bounds.check_values(call)
    out, lse, dout, dlse = _allocate_jvp(call, *tangents)
    dq, dk, dv, dbias, dsink = tangents
    backends.select(call.q).jvp(chunks.as_mask(call), out, lse, Tangents(dq, dk, dv, dbias, dout, dlse))
    if dsink is not None and call.sink is not None:
        by_sink = sink_weights(call.sink, lse) * dsink[:, None]
        dlse += by_sink
        dout.addcmul_(by_sink.mT[..., None], out, value=-1)
    return out, lse, dout, dlse


jvp = Op(
    "jvp",
    {f"d{name}": "Tensor?" for name in DIFFERENTIABLE},
    "(Tensor, Tensor, Tensor, Tensor)",
    _run_jvp,
    _allocate_jvp,
)
