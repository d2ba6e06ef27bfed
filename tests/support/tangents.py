"""Runs one call in forward mode, and holds its results and their tangents to the reference."""

import math

import torch
from torch.autograd import forward_ad

from tests.support import layouts, reference, tolerance
from tests.support.verify import NOT_MATHEMATICAL, TRAINABLE, verify, with_nan


def _terms(exact, ds, dv, dlse):
    """The root sums of squares of the terms behind the tangents of out and of the LSE. `ds` is that of the scores'."""
    weighted = exact.p * (ds + dlse.abs()[..., None])
    kept, weighted_kept = (exact.p * exact.dropout).square(), (weighted * exact.dropout).square()
    of_lse = weighted.norm(dim=-1)
    of_out = weighted_kept @ exact.v.square() + kept @ dv.square()
    of_out += ((of_lse + dlse.abs())[..., None] * exact.out.transpose(1, 2)).square()
    return of_out.sqrt().transpose(1, 2), of_lse


def _unexpanded(x):
    """torch lays a tangent out like its primal, which it cannot if that is expanded."""
    return x.contiguous() if 0 in x.stride() else x


def verify_jvp(backend, q, k, v, attend=layouts.dense, *, carry=TRAINABLE, train=(), through_lse=False, **options):
    """`verify` of the results that come with tangents on the inputs that `carry` names; and then of their tangents.

    The tangents have a mean, and NaN wherever the inputs do.
    """
    live_queries, _, visible = reference.band(q, k, **options)
    inputs, live = {"q": q, "k": k, "v": v, **options}, {"q": live_queries, "k": visible.any(1), "v": visible.any(1)}
    given = {name: torch.randn_like(inputs[name]) + 0.5 for name in carry if inputs.get(name) is not None}
    given = {name: with_nan(x, live[name]) if name in live else x for name, x in given.items()}

    def with_tangents(function, arguments, cast=lambda x: x):
        primals = {name: cast(_unexpanded(arguments[name])) for name in given}
        with forward_ad.dual_level():
            duals = {name: forward_ad.make_dual(primals[name], cast(x)) for name, x in given.items()}
            results, tangents = zip(*map(forward_ad.unpack_dual, function(**arguments | duals)[:2]), strict=True)
        # The reference's LSE has none if only v does.
        return results, [torch.zeros_like(x) if dx is None else dx for x, dx in zip(results, tangents, strict=True)]

    def carrying(**arguments):
        results, found[:] = with_tangents(attend, arguments)
        return results

    found, calls = [], len(backend.calls)
    verify(backend, q, k, v, carrying, train=train, through_lse=through_lse, **options)
    assert len(backend.calls) == calls + 1 or train, "the output comes from the tangent's own pass"

    inputs = {name: value for name, value in inputs.items() if name not in NOT_MATHEMATICAL}
    if options.get("dropout_p"):
        inputs["random_bytes"] = reference.random_bytes(backend.calls[-1].rng_state, *found[1].shape, k.shape[1])
    with torch.no_grad():
        _, truth = with_tangents(reference.attention, inputs | {"dtype": torch.float64}, torch.Tensor.double)
        _, plain = with_tangents(reference.attention, inputs | {"dtype": q.dtype})
        exact = reference.attention(dtype=torch.float64, **inputs)

        def by_head(name, like):
            x = given[name].double().nan_to_num(0).transpose(1, 2) if name in given else torch.zeros_like(like)
            return x.repeat_interleave(like.shape[1] // x.shape[1], 1)

        dq, dk, dv = by_head("q", exact.q), by_head("k", exact.k), by_head("v", exact.v)
        ds = abs(exact.scale) * (dq.square() @ exact.k.square().mT + exact.q.square() @ dk.square().mT).sqrt()
        ds = ds + given["bias"].double().abs() if "bias" in given else ds
        checks = zip(("out", "lse"), found, truth, plain, _terms(exact, ds, dv, truth[1]), strict=True)
        for name, ours, exact_tangent, yardstick, terms in checks:
            least = tolerance.floor(exact_tangent, terms, q.dtype)
            tolerance.assert_within(
                f"{name}'s tangent", ours, exact_tangent, yardstick, tolerance.GRADIENT_FACTOR, least
            )
        assert not found[0][~(exact.scores > -math.inf).any(-1).transpose(1, 2)].any()
