"""Runs one call, forward and backward, and holds every result to the reference."""

import math

import torch

from tests.support import layouts, reference, tolerance

TRAINABLE = ("q", "k", "v", "bias", "learnable_sink")
NOT_MATHEMATICAL = ("deterministic", "num_splits", "sm_margin")


def with_nan(x, live):
    """A copy of a (b, s, ...) tensor with NaN in its dead tokens; x itself, layout and all, if it has none."""
    if live.all():
        return x
    return x.double().where(live.view(*live.shape, *[1] * (x.dim() - 2)), math.nan).to(x.dtype)


def verify(backend, q, k, v, attend=layouts.dense, *, train=TRAINABLE, dout=None, through_lse=False, **options):
    """Checks `attend(q, k, v, **options) -> (out, lse)`, and the gradients of the inputs that `train` names.

    Dead tokens, and keys outside every query's band, are given NaN first. Returns the results by name.
    """
    live_queries, _, visible = reference.band(q, k, **options)
    seen = visible.any(1)
    if options.get("indices") is not None:  # a live key that is listed may be read, even outside the band
        live = reference.band(q, k, seqused_q=options.get("seqused_q"), seqused_k=options.get("seqused_k")).visible
        seen = (live & (reference.times_listed(options["indices"], k.shape[1]) > 0)).any(1)
    inputs = {"q": with_nan(q, live_queries), "k": with_nan(k, seen), "v": with_nan(v, seen), **options}
    if options.get("qv") is not None:
        inputs["qv"] = with_nan(options["qv"], live_queries)
    train = [name for name in train if inputs.get(name) is not None]
    dtype = torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype
    wide = torch.promote_types(dtype, torch.float32)

    dlse = None
    if train:
        dout = backend.randn(*q.shape[:-1], v.shape[-1], dtype=dtype) if dout is None else dout
        dout = with_nan(dout, live_queries)
        if through_lse:
            dlse = with_nan(backend.randn(*q.shape[:-1], dtype=wide), live_queries).transpose(1, 2)

    def run(function, leaf=lambda x: x, **arguments):
        leaves = {name: leaf(arguments[name]).detach().requires_grad_() for name in train}
        result = function(**{**arguments, **leaves})
        if not train:
            return result, {}
        outputs, received = (result[:2], (dout, dlse)) if through_lse else (result[0], dout)
        gradients = torch.autograd.grad(outputs, list(leaves.values()), received)
        return result, dict(zip(train, gradients, strict=True))

    (out, lse), gradients = run(attend, **inputs)
    assert (out.dtype, lse.dtype) == (dtype, wide)

    inputs = {name: value for name, value in inputs.items() if name not in NOT_MATHEMATICAL}
    if options.get("dropout_p"):
        inputs["random_bytes"] = reference.random_bytes(backend.calls[-1].rng_state, *lse.shape, k.shape[1])
    exact, exact_gradients = run(reference.attention, torch.Tensor.double, dtype=torch.float64, **inputs)
    plain, plain_gradients = run(reference.attention, dtype=dtype, **inputs)

    with torch.no_grad():
        least = tolerance.floor(exact.out, tolerance.out_terms(exact), dtype)
        if q.dtype.itemsize == 1:
            least += tolerance.fp8_probabilities(exact)
        tolerance.assert_within("out", out, exact.out, plain.out, tolerance.FORWARD_FACTOR, least)
        plain_lse, least = reference.attention(dtype=wide, **inputs).lse, tolerance.lse_floor(exact, q.dtype)
        tolerance.assert_within("lse", lse, exact.lse, plain_lse, tolerance.FORWARD_FACTOR, least)

        terms = tolerance.gradient_terms(exact, dout, dlse, k.shape[2], options.get("bias")) if train else {}
        for name, gradient in gradients.items():
            truth, yardstick = exact_gradients[name], plain_gradients[name]
            least = tolerance.floor(truth, terms[name], dtype, gradient.dtype)
            tolerance.assert_within(f"d{name}", gradient, truth, yardstick, tolerance.GRADIENT_FACTOR, least)

        # What is zero by definition is zero exactly.
        blind = ~(exact.scores > -math.inf).any(-1).transpose(1, 2)
        assert not out[blind].any()
        for name, dead in (("q", blind), ("k", ~seen), ("v", ~seen)):
            assert name not in gradients or not gradients[name][dead].any(), f"d{name} is not 0 where nothing is seen"
    return {"out": out.detach(), "lse": lse.detach(), **{f"d{name}": value for name, value in gradients.items()}}


def verify_result(backend, out, lse, q, k, v, **options):
    """`verify` for a forward result that is already there."""
    verify(backend, q, k, v, lambda **_: (out, lse), train=(), **options)


def same_bits(a, b):
    """Equality that holds for NaN and for fp8."""
    as_bytes = [x.detach().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8) for x in (a, b)]
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(*as_bytes)
