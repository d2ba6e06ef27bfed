"""The derivatives of the ops, and the route that a call takes: straight to its kernel, or through the dispatcher."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, peek_interpreter_stack
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.autograd.function import Function

from flash_ck.call import SCALARS, Attention, check_backward, replaced
from flash_ck.mods import program
from flash_ck.ops import attention, batching, derivatives, library, seed
from flash_ck.ops.attention import DIFFERENTIABLE
from flash_ck.ops.combine import combine
from flash_ck.ops.derivatives import Transformable
from flash_ck.ops.sink import run_sink_gradient, sink_gradient

_FORWARD_ONLY = [
    Attention._fields.index(name)
    for name in ("block_table", "cache_batch_idx", "leftpad_k", "q_descale", "k_descale", "v_descale", "indices")
]

# By the type of q: how a tensor subclass that knows better than the dispatcher, such as DTensor, does `attend`.
ROUTES: dict[type, Callable[[Attention, bool, bool], tuple[Tensor, Tensor, Tensor | None]]] = {}


def attend(call: Attention, deterministic: bool, with_random_bytes: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """out, the LSE and dropout's bytes, differentiably, through the dispatcher. `max_logits` keeps the LSE stacked."""
    if type(call.q) in ROUTES:
        return ROUTES[type(call.q)](call, deterministic, with_random_bytes)
    if call.dropout_p and not will_have_gradients(call):
        seed.note_no_backward_pass()
    if library.is_transformed():
        fields: Any = (*call,)  # torch 2.8 cannot compile a slice of a named tuple
        tensors = (call.q, call.k, call.v, *fields[library.OPTIONAL_TENSORS], *call.captured)
        derivatives.keep_in_graph()
        settings = (fields[SCALARS], deterministic, with_random_bytes, forward_ad._current_level)
        out, lse, random_bytes = _forward_transformed(settings, *tensors)
    else:
        out, lse, random_bytes = attention.forward(call, deterministic, with_random_bytes, True)
    return out, lse if call.max_logits else lse[0], random_bytes


def attend_eagerly(
    call: Attention, deterministic: bool, with_random_bytes: bool, with_lse: bool, packed: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The same for a call that nothing observes. `packed` is the qkv or kv that it is cut from."""
    q, k, v, bias, sink = call.q, call.k, call.v, call.bias, call.sink
    if not (torch.is_grad_enabled() and torch._C._any_requires_grad(q, k, v, bias, sink)):
        if with_lse:
            return attention.run_forward(call, deterministic, with_random_bytes)
        return attention.run_for_out(call), None, None
    check_backward(call)
    shape = None if packed is None else packed.shape
    inputs: tuple[Tensor | None, ...] = (q, k, v) if shape is None else (q if shape[-3] == 2 else None, packed, None)
    if bias is not None or sink is not None:
        inputs += (bias, sink)
    results = _apply_eager((call, deterministic, with_random_bytes, with_lse, shape), *inputs)
    return results if with_lse else (results, None, None)


def trains_captured(call: Attention) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in call.captured)


def will_have_gradients(call: Attention) -> bool:
    inputs = (*(getattr(call, name) for name in DIFFERENTIABLE), call.qv, *call.captured)
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def _save(ctx: Any, scalars: Any, tensors: Any, deterministic: bool, results: Any, packed: Any = None) -> None:
    ctx.save_for_backward(results[0], results[1], *tensors)
    ctx.scalars, ctx.deterministic, ctx.packed_shape = scalars, deterministic, packed
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, with_dbias: bool, with_dsink: bool, trained: Sequence[bool] = ()
) -> tuple[Any, ...]:
    """The backward formula: a gradient for each of `DIFFERENTIABLE`. A packed input's stands in k's place.

    If any captured tensor is `trained`, the list of their gradients follows.
    """
    saved = ctx.saved_tensors
    out, lse, call = saved[0], saved[1], library.call_from(saved[2:], ctx.scalars)
    _refuse_forward_only(call)
    if lse.dim() < out.dim():  # a program that was exported before the LSE had a remainder
        with torch.no_grad():
            lse = attention.forward(call, False, False, True)[1]
    elif dlse is not None and dlse.dim() == lse.dim():
        dlse = dlse[0]
    given = torch.zeros_like(out) if dout is None else dout

    deterministic, shape, packed, dcaptured = ctx.deterministic, ctx.packed_shape, None, []
    # Grad mode is on under create_graph, and then the op is what refuses a second derivative.
    if by_op := bool(trained) or torch.is_grad_enabled() or library.are_observed((*saved, dout, dlse)):
        arguments = (out, lse, given, dlse, deterministic, with_dbias, with_dsink)
        dq, dk, dv, dbias, delta, *dcaptured = _backward_by_op(call, arguments, trained)
        if shape is not None:
            packed = torch.stack((dq, dk, dv)[-shape[-3] :], dim=-3)
    else:
        into: Any = None
        if shape is not None:
            packed = out.new_empty(shape)
            into = packed.unbind(-3) if shape[-3] == 3 else (out.new_empty(call.q.shape), *packed.unbind(-3))
        dq, dk, dv, dbias, delta = attention.run_backward(
            call, out, lse, given, dlse, deterministic, with_dbias, with_dsink, into, with_delta=with_dsink
        )

    if shape is not None:
        dq, dk, dv = dq if shape[-3] == 2 else None, packed, None
    dsink = None
    if with_dsink and call.sink is not None:
        through_op = _TransformedSinkGradient.apply if library.is_transformed() else sink_gradient
        dsink = (through_op if by_op else run_sink_gradient)(call.sink, lse, delta)
    return dq, dk, dv, dbias if with_dbias else None, dsink, *dcaptured


def _backward_by_op(call: Attention, arguments: tuple[Any, ...], trained: Sequence[bool]) -> tuple[Any, ...]:
    if library.is_transformed():
        if trained:
            _refuse_captured_under_transform()
        return _TransformedBackward.apply(call[SCALARS], *arguments, *library.tensors_of(call))
    if not trained:
        return attention.backward(call, *arguments)
    call = call._replace(mods=program.with_gradients(call.mods, trained))
    *gradients, dcaptured = attention.backward_with_captured(call, *arguments)
    return *gradients, attention.by_slot(call, dcaptured)


def _refuse_captured_under_transform() -> None:
    raise ValueError(
        "flash_ck has no gradient under torch.func or vmap for a tensor that a mod captures; "
        "detach it, or pass it as `bias`"
    )


def _refuse_forward_only(call: Attention) -> None:
    if call.k.itemsize == 1:
        raise ValueError(f"attention has no backward pass for k and v in {call.k.dtype}")
    if call.alibi_slopes is not None and abs(call.diagonal or 0) > 2**23:  # the passes would round distances apart
        raise ValueError("attention has no backward pass with alibi_slopes and a diagonal beyond 2**23")
    for place in _FORWARD_ONLY:
        if call[place] is not None:
            raise ValueError(f"attention has no backward pass with {call._fields[place]}")


class _Eager(Function):
    """Takes its settings as one tuple, then `DIFFERENTIABLE` again, where autograd can see them.

    Autograd spends microseconds on each input and result, so those that are not wanted are left off the end.
    """

    @staticmethod
    def forward(ctx: Any, settings: tuple[Attention, bool, bool, bool, torch.Size | None], *inputs: Any) -> Any:
        call, deterministic, with_random_bytes, with_lse, packed_shape = settings
        results = attention.run_forward(call, deterministic, with_random_bytes, True)
        _save(ctx, call[SCALARS], library.tensors_of(call), deterministic, results, packed_shape)
        out, lse, random_bytes = results
        if not with_lse:
            return out
        # Cut out here, the LSE gets its own gradient, and autograd need not pad that with zeros.
        return out, lse if call.max_logits else lse[0].detach(), random_bytes

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None, _: None = None) -> Any:  # type: ignore[override]
        with_dbias, with_dsink = ctx.needs_input_grad[4:] or (False, False)
        return None, *_gradients(ctx, dout, dlse, with_dbias, with_dsink)  # autograd drops a surplus of None


# Function.apply spends more on looking for torch.func, which `dispatch.checked` has already ruled out.
_apply_eager = super(Function, _Eager).apply  # type: ignore[misc]


_Settings = tuple[Any, bool, bool, int]  # a call's scalars, `deterministic`, `with_random_bytes` and the dual level


def _for_each_tensor(ctx: Any, needs: Sequence[bool], dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    """The backward formula, for a `Function` that takes all of a call's tensors."""
    needed = library.call_from(needs, ctx.scalars)
    if any(needed.captured):
        _refuse_captured_under_transform()
    gradients = _gradients(ctx, dout, dlse, bool(needed.bias), bool(needed.sink))
    found = dict(zip(DIFFERENTIABLE, gradients, strict=True)) | {"captured": [None] * len(needed.captured)}
    return library.tensors_of(Attention._make(map(found.get, Attention._fields)))


class _Transformed(Transformable):
    """Takes its settings, then all tensors, so that none hides a tangent."""

    @staticmethod
    def forward(settings: _Settings, *tensors: Any) -> Any:
        return attention.forward(library.call_from(tensors, settings[0]), settings[1], settings[2], True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, inputs[0][0], inputs[1:], inputs[0][1], output)

    @staticmethod
    def backward(ctx: Any, *received: Any) -> Any:
        return None, *_for_each_tensor(ctx, ctx.needs_input_grad[1:], received[0], received[1])

    @staticmethod
    def vmap(info: Any, in_dims: Any, settings: _Settings, *tensors: Any) -> Any:
        """Unlike a generated rule, it leaves a bias that the samples share with one gradient, and not one for each."""

        def run(arguments: batching.Arguments) -> Any:
            call = Attention(**arguments)
            return _forward_transformed((call[SCALARS], *settings[1:]), *library.tensors_of(call))

        arguments, dims = (library.call_from(x, settings[0])._asdict() for x in (tensors, in_dims[1:]))
        return batching.over_samples(info.batch_size, arguments, dims, run, batching.FORWARD_RESULTS)


_TANGENTS = [f"d{name}" for name in DIFFERENTIABLE]
_FIRST_PRIMAL = 1 + len(_TANGENTS)


class _Jvp(Transformable):
    """Takes the settings, the tangents, and then the call's tensors. A `Function`'s own `jvp` would come after its
    forward pass, and so be a second one."""

    @staticmethod
    def forward(settings: _Settings, *tensors: Any) -> Any:
        return attention.jvp(library.call_from(tensors[len(_TANGENTS) :], settings[0]), *tensors[: len(_TANGENTS)])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, inputs[0][0], inputs[_FIRST_PRIMAL:], inputs[0][1], output)

    @staticmethod
    def backward(ctx: Any, *received: Any) -> Any:
        dout, dlse = received[:2]
        if of_tangents := [x for x in received[2:] if x is not None]:
            dout = torch.zeros_like(ctx.saved_tensors[0]) if dout is None else dout
            dout = derivatives.refuse_gradients_of_tangents(dout, of_tangents, is_fake(dout))
        gradients = _for_each_tensor(ctx, ctx.needs_input_grad[_FIRST_PRIMAL:], dout, dlse)
        if forward_ad._current_level >= 0:  # they have tangents, which are not known and must not pass for zeros
            gradients = tuple(x if x is None else forward_ad.make_dual(x, x * math.nan) for x in gradients)
        return *[None] * _FIRST_PRIMAL, *gradients

    @staticmethod
    def vmap(info: Any, in_dims: Any, settings: _Settings, *tensors: Any) -> Any:
        def by_name(values: Sequence[Any]) -> batching.Arguments:
            call = library.call_from(values[len(_TANGENTS) :], settings[0])
            return call._asdict() | dict(zip(_TANGENTS, values, strict=False))

        def run(arguments: batching.Arguments) -> Any:
            call = Attention._make(map(arguments.get, Attention._fields))
            return _Jvp.apply((call[SCALARS], *settings[1:]), *map(arguments.get, _TANGENTS), *library.tensors_of(call))

        return batching.over_samples(info.batch_size, by_name(tensors), by_name(in_dims[1:]), run, batching.JVP_RESULTS)


@derivatives.untraced
def _forward_transformed(settings: _Settings, *tensors: Any) -> Any:
    """Tangents show only where forward mode is the innermost transform. The rule for vmap comes back here."""
    scalars, _, with_random_bytes, level = settings
    innermost = peek_interpreter_stack()
    if level < 0 or (innermost is not None and innermost.key() != TransformType.Jvp):
        return _Transformed.apply(settings, *tensors)
    call, tangents = library.call_from(tensors, scalars), []
    for name in DIFFERENTIABLE:
        given = getattr(call, name)
        primal, tangent = (None, None) if given is None else forward_ad.unpack_dual(given, level=level)
        if primal is not None and tangent is not None:
            call, tangent = replaced(call, **{name: primal}), tangent.to(primal.dtype)
        tangents.append(tangent)
    if all(tangent is None for tangent in tangents):
        return _Transformed.apply(settings, *tensors)
    if with_random_bytes:
        raise NotImplementedError("flash_ck has no forward-mode derivative (jvp) with dropout and return_attn_probs")
    out, lse, dout, dlse = _Jvp.apply(settings, *tangents, *library.tensors_of(call))
    dlse = dlse.expand_as(lse)  # no caller sees the other planes' tangents
    duals = (forward_ad.make_dual(x, tangent, level=level) for x, tangent in ((out, dout), (lse, dlse)))
    return *duals, out.new_empty(0, dtype=torch.uint8)


class _TransformedBackward(Transformable):
    """Takes the scalars, then the backward op's own seven arguments, then the call's tensors."""

    generate_vmap_rule = True
    backward = staticmethod(derivatives.refuse_second_derivative)

    @staticmethod
    def forward(scalars: Any, *values: Any) -> Any:
        return attention.backward(library.call_from(values[7:], scalars), *values[:7])


class _TransformedSinkGradient(Transformable):
    generate_vmap_rule = True
    backward = staticmethod(derivatives.refuse_second_derivative)

    @staticmethod
    def forward(sink: Tensor, lse: Tensor, delta: Tensor) -> Any:
        return sink_gradient(sink, lse, delta)


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    call, deterministic, *_ = attention.forward.unflatten(inputs)
    _save(ctx, call[SCALARS], library.tensors_of(call), deterministic, output)


def _gradients_for_op(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: Any) -> Any:
    needed = dict(zip(attention.forward.names, ctx.needs_input_grad, strict=False))
    found: dict[str, Any] = {"captured": [None] * len(needed["captured"])}
    trained = needed["captured"] if any(needed["captured"]) else ()
    gradients = _gradients(ctx, dout, dlse, needed["bias"], needed["sink"], trained)
    found.update(zip((*DIFFERENTIABLE, "captured"), gradients, strict=False))
    return tuple(map(found.get, needed))


def _save_for_combine(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs)


def _gradients_for_combine(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor, Tensor]:
    out_partial, lse_partial = ctx.saved_tensors
    weights = lse_partial.softmax(0).masked_fill(lse_partial == -math.inf, 0)
    row_weights = weights.mT.unsqueeze(-1)
    # A part that saw no key may hold anything.
    dweights = (out_partial.masked_fill(row_weights == 0, 0) * dout.to(weights.dtype)).sum(-1).mT
    dlse_partial = weights * (dweights - (weights * dweights).sum(0) + dlse)
    return (row_weights * dout).to(out_partial.dtype), dlse_partial


class _TransformedCombine(Transformable):
    generate_vmap_rule = True
    setup_context = staticmethod(_save_for_combine)
    backward = staticmethod(_gradients_for_combine)

    @staticmethod
    def forward(out_partial: Tensor, lse_partial: Tensor) -> Any:
        return combine(out_partial, lse_partial)


def merge(out_partial: Tensor, lse_partial: Tensor) -> tuple[Tensor, Tensor]:
    if library.is_transformed():
        return derivatives.apply(_TransformedCombine, out_partial, lse_partial)
    return combine(out_partial, lse_partial)


attention.forward.op.register_autograd(_gradients_for_op, setup_context=_save_for_op)
attention.backward.op.register_autograd(derivatives.refuse_second_derivative)
attention.backward_with_captured.op.register_autograd(derivatives.refuse_second_derivative)
attention.jvp.op.register_autograd(derivatives.refuse_second_derivative)
sink_gradient.register_autograd(derivatives.refuse_second_derivative)
combine.register_autograd(_gradients_for_combine, setup_context=_save_for_combine)
