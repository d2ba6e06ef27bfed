"""Inputs on which softmax has gone wrong in the field."""

import math

import pytest
import torch

import flash_ck
from tests.support import layouts
from tests.support.verify import verify


@pytest.mark.cdna
@pytest.mark.parametrize("d", [16, 64])
def test_huge_logits(backend, d):
    x = torch.full((1, 1, 1, d), 133120.0, dtype=torch.bfloat16, device=backend.device)
    assert torch.equal(flash_ck.flash_attn_func(x, x, x), x)


@pytest.mark.parametrize("level", [-1e4, -1e30, 1e30])
def test_no_level_of_bias_is_taken_for_a_mask(backend, level):
    """Equal scores give the mean of v, however large they are."""
    q, k, v = backend.qkv(1, 3, 128)
    bias = torch.full((128,), level, device=backend.device)
    out, lse = layouts.dense(q * 0, k, v * 0 + 3, bias=bias)
    assert (out == 3).all()
    torch.testing.assert_close(lse, torch.full_like(lse, level + math.log(128)))


@pytest.mark.cdna
def test_maximum_that_climbs_or_falls_from_tile_to_tile(backend):
    q, k, v = backend.qkv(2, 5, 600)
    ramp = torch.linspace(-12, 12, 600, device=backend.device)
    q[..., 0], k[0, :, :, 0], k[1, :, :, 0] = 32, ramp[:, None], -ramp[:, None]
    verify(backend, q, k, v)


@pytest.mark.cdna
@pytest.mark.core
@pytest.mark.parametrize("level", [-250.0, 250.0, 300.0])
def test_gradients_keep_their_precision_under_a_large_lse(backend, level):
    """Past 256, the kernels subtract it in another way. The reference is the same call without the level."""
    q, k, v = backend.qkv(1, 130, 140, 1, dtype=torch.float16)

    def attend(**arguments):
        out, lse = layouts.dense(bias=torch.full((140,), level, device=backend.device), **arguments)
        return out, lse - level

    verify(backend, q, k, v, attend)


def swamping(backend, level, cause):
    """Options that add `level` to every score of the first 16 of 140 queries."""
    levels = torch.zeros(140, device=backend.device)
    levels[:16] = level
    if cause == "score_mod":
        return {"score_mod": lambda score, b, h, i, j: score + levels[i]}
    return {"bias": levels[:, None].repeat(1, 256).bfloat16()}


@pytest.mark.cdna
@pytest.mark.core
@pytest.mark.parametrize("cause", ["bias", "score_mod"])
def test_rows_whose_scores_are_all_swamped(backend, cause):
    """Their weights are equal, and their LSE is too large to show the count of keys, or of each split's."""
    q, k, v = backend.qkv(1, 140, 256, 1)
    lowest = swamping(backend, torch.finfo(torch.bfloat16).min, cause)
    for options in ({"num_splits": 1}, {"num_splits": 2, "causal": True}):
        verify(backend, q, k, v, **lowest, **options)

    # -1e9 swamps them in fp32 but not in float64, so the reference keeps the lower level.
    def attend(**arguments):
        out, lse = layouts.dense(**arguments | swamping(backend, -1e9, cause))
        return out, lse.where(lse > -1e8, torch.finfo(torch.bfloat16).min)

    verify(backend, q, k, v, attend, train="qkv", num_splits=1, **lowest)


@pytest.mark.cdna
@pytest.mark.core
@pytest.mark.parametrize("level", [-3e4, -1e6, 1e7, -1e9, 1e20])
@pytest.mark.parametrize("cause", ["bias", "q and k", "ALiBi", "sink"])
def test_both_passes_use_the_same_weights(backend, cause, level):
    """However coarse the scores are. With v and dout the identity, out and dv are each pass's weights."""
    q, k, v = backend.qkv(1, 64, 64, 1, dtype=torch.float16 if abs(level) < 1e9 else torch.bfloat16)
    identity = torch.eye(64, dtype=v.dtype, device=backend.device)[None, :, None].requires_grad_()
    options = {"bias": torch.full((64,), level, device=backend.device)}
    if cause == "q and k":
        q[..., 0], k[..., 0], options = math.copysign(abs(level * 10) ** 0.5, level), abs(level * 10) ** 0.5, {}
    elif cause == "ALiBi":
        options = {"alibi_slopes": torch.full((1,), -level / 2**23, device=backend.device), "diagonal": 2**23}
    elif cause == "sink":
        options["learnable_sink"] = torch.full((1,), level, device=backend.device, requires_grad=True)
    out = flash_ck.flash_attn_func(q, k, identity, softmax_scale=0.1, **options)
    out.backward(identity.detach())

    eps = torch.finfo(v.dtype).eps
    weights = out[0, :, 0].detach().double()
    torch.testing.assert_close(identity.grad[0, :, 0].T.double(), weights, rtol=2 * eps, atol=1e-6)
    left = 1 - weights.sum(1)
    if cause == "sink":
        expected = -(left * weights.diagonal()).sum()
        torch.testing.assert_close(options["learnable_sink"].grad[0].double(), expected, rtol=0.1, atol=0)
    else:
        assert left.abs().max() < eps


@pytest.mark.cdna
@pytest.mark.core
@pytest.mark.parametrize("queries", [3, 64])
def test_both_passes_add_up_a_score_in_the_same_order(backend, queries):
    """Their tiles differ. At these sizes, a score's last bit would change its weight by far more than a rounding."""
    q, k, v = backend.qkv(1, queries, 64, 1)
    out = flash_ck.flash_attn_func(q * 2**12, k * 2**12, v.requires_grad_())
    out.sum().backward()
    chosen = (q[0, :, 0].double() @ k[0, :, 0].double().T).argmax(1)
    assert torch.equal(v.grad[0, :, 0, 0], torch.bincount(chosen, minlength=64).to(v.dtype))


def test_parts_with_equal_and_huge_lses_combine_to_their_mean(backend):
    parts = backend.randn(2, 1, 3, 2, 64, dtype=torch.float32).requires_grad_()
    out, _ = flash_ck.flash_attn_combine(parts, torch.full((2, 1, 2, 3), -1e9, device=backend.device))
    torch.testing.assert_close(out, parts.mean(0))
    assert (torch.autograd.grad(out.sum(), parts)[0] == 0.5).all()


@pytest.mark.core
@pytest.mark.parametrize("softcap", [1e300, 3e38, 1e30, 1e6, 1e-30, 1e-300])
def test_any_softcap(backend, softcap):
    """The yardstick, plain PyTorch in 16 bits, overflows on these, so it has the cap that each amounts to."""
    q, k, v = backend.qkv(1, 70, 70, 1)

    def attend(**arguments):
        return layouts.dense(**arguments | {"softcap": softcap})

    verify(backend, q, k, v, attend, alibi_slopes=backend.rand(1) / 8, softmax_scale=None if softcap > 1 else 0.0)
    if softcap < 1:
        flat = flash_ck.flash_attn_func(q, k, v, softmax_scale=0.0, softcap=1.0)
        assert torch.equal(flash_ck.flash_attn_func(q, k, v, softmax_scale=1e30, softcap=softcap), flat)


@pytest.mark.parametrize("scale", [1e30, -1e30])
def test_the_largest_scales_choose_one_key(backend, scale):
    q, k, v = backend.qkv(1, 70, 200, 1)
    best = (q[0, :, 0].double() @ k[0, :, 0].double().T * scale).argmax(1)
    assert torch.equal(flash_ck.flash_attn_func(q, k, v, softmax_scale=scale), v[:, best])


@pytest.mark.parametrize("scale", [0.0, -0.125, 0.5, 1e-9, 1e-20])
@pytest.mark.parametrize("length", [5, 140])
def test_any_scale(backend, scale, length):
    verify(backend, *backend.qkv(1, length, length), softmax_scale=scale, causal=True)


@pytest.mark.cdna
@pytest.mark.parametrize("num_splits", [1, 2])
def test_nan_in_a_query_shows_in_its_row_alone(backend, num_splits):
    q, k, v = backend.qkv(2, 16, 16, 4)
    clean = flash_ck.flash_attn_func(q, k, v, num_splits=num_splits)
    q[1, 3, 2], clean[1, 3, 2] = math.nan, math.nan
    out = flash_ck.flash_attn_func(q, k, v, num_splits=num_splits)
    torch.testing.assert_close(out, clean, rtol=0, atol=0, equal_nan=True)


@pytest.mark.core
@pytest.mark.parametrize("d", [8, 72, 136, 264])
def test_nan_in_one_heads_gradient_reaches_no_other_head(backend, d):
    """These are narrower than the columns that the waves share out."""
    q, k, v = (x.requires_grad_() for x in backend.qkv(1, 64, 260, d=d))
    dout = torch.randn_like(q)
    dout[:, :, 0] = math.nan
    for gradient in torch.autograd.grad(flash_ck.flash_attn_func(q, k, v), (q, k, v), dout):
        assert gradient[:, :, 1].isfinite().all()


def test_one_key_past_a_tile(backend):
    q, k, v = backend.qkv(1, 3, 129, d=128)
    out, lse = layouts.dense(q * 0, k, torch.ones_like(v))
    assert (out == 1).all()
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(129)))


@pytest.mark.core
def test_results_round_to_nearest_even(backend):
    """The mean of two neighbouring bf16 numbers is a tie."""
    q, k, v = backend.qkv(1, 1, 2)
    lower = v[:, 0].view(torch.int16)
    v[:, 1] = (lower + 1).view(torch.bfloat16)
    assert torch.equal(flash_ck.flash_attn_func(q * 0, k, v)[:, 0].view(torch.int16), lower + lower % 2)


def test_probabilities_are_rounded_and_not_truncated(backend):
    """Roundings cancel in a long sum, where truncations would take the mean of ones below 1. A third rounds up."""
    q, k, v = backend.qkv(1, 70, 300)
    assert (flash_ck.flash_attn_func(q / 2, k, torch.ones_like(v)) == 1).all()
    dv = verify(backend, q[:, :1] * 0, k[:, :3], v[:, :3], dout=torch.ones_like(q[:, :1]))["dv"]
    assert torch.equal(dv, torch.full_like(dv, 1 / 3))


def test_subnormal_fp16_gradients_survive(backend):
    if backend.arch == "gfx90a":
        pytest.skip("gfx90a's matrix instructions flush fp16 subnormals")
    q, k, v = backend.qkv(1, 1, 1, heads=1, dtype=torch.float16)
    dout = torch.full_like(q, 2**-16)
    assert torch.equal(verify(backend, q, k, v, dout=dout, causal=True)["dv"], dout)
