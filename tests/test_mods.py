"""score_mod and mask_mod. Each function is a kernel of its own, so few run on every backend, and they are crowded."""

import pytest
import torch
import torch.nn.functional as F

import flash_ck
from tests.support import layouts
from tests.support.mods import FORMULAS, crowded_mods, formulas_as_a_mod, key_ranges
from tests.support.verify import verify


@pytest.mark.core
def test_dense(backend):
    verify(backend, *backend.qkv(2, 150, 131, 4, 2), **crowded_mods(backend), through_lse=True)


def test_with_every_other_feature(backend):
    options = {"bias": backend.randn(4, 70, 70), "attn_mask": backend.rand(70) < 0.9, "learnable_sink": backend.rand(4)}
    options |= {"softcap": 5.0, "alibi_slopes": backend.rand(4) / 8, "dropout_p": 0.2, "window_size": (40, 9)}
    verify(backend, *backend.qkv(2, 70, 70, 4), **crowded_mods(backend), **options)


def test_varlen_positions_count_within_each_sequence(backend):
    lengths = {"seqused_q": backend.index([33, 150]), "seqused_k": backend.index([131, 20])}
    verify(backend, *backend.qkv(2, 150, 131, 4, 2), layouts.varlen, **crowded_mods(backend), **lengths)


def test_paged_decoding_in_splits(backend):
    options = {"seqused_k": backend.index([150, 77]), "num_splits": 2, "train": ()}
    verify(backend, *backend.qkv(2, 3, 150, 4, 2), layouts.paged, **crowded_mods(backend), **options)


def test_a_hidden_score_may_be_anything(backend):
    """Its value and its slope are NaN here."""
    q, k, v = backend.qkv(1, 40, 40)

    def within_the_band(q, k, v, **options):
        return layouts.dense(q, k, v, **options | {"score_mod": lambda s, b, h, i, j: s * (i - j).sqrt()})

    verify(backend, q, k, v, within_the_band, causal=True, score_mod=lambda s, b, h, i, j: s * (i - j).abs().sqrt())


SCORES = [-2.875, -1.25, -0.375, 0.25, 0.625, 1.125, 2.375, 2.875]


def test_every_operation_and_its_derivative(backend):
    """With one key, the LSE is the modified score, and the gradient of the bias is the slope."""
    q = torch.zeros(len(SCORES), 16, len(FORMULAS), 64, dtype=torch.bfloat16, device=backend.device)
    bias = torch.tensor(SCORES, device=backend.device)[:, None, None, None].repeat(1, len(FORMULAS), 16, 1)
    options = {"bias": bias.requires_grad_(), "score_mod": formulas_as_a_mod(FORMULAS), "return_lse": True}
    _, lse = flash_ck.flash_attn_func(q, q[:, :1], q[:, :1], **options)
    lse.sum().backward()

    wrong = []
    for head, formula in enumerate(FORMULAS):
        s = torch.tensor(SCORES, dtype=torch.float64)[:, None].repeat(1, 16).requires_grad_()
        value = eval(formula, {"torch": torch, "F": F, "s": s, "n": torch.arange(-8, 8).int()}).double() + 0 * s
        (slope,) = torch.autograd.grad(value.sum(), s)
        # The hardware's tanh has 11 bits, and the rest nearly all of a float's.
        accuracy = 2**-8 if "tanh" in formula else 2**-14
        for found, exact in ((lse[:, head], value), (bias.grad[:, head, :, 0], slope)):
            if not torch.allclose(found.double().cpu(), exact, rtol=accuracy, atol=accuracy):
                wrong.append(formula)
    assert not wrong


def test_nothing_traps_or_reads_out_of_bounds(backend):
    dtypes = (torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.float16, torch.float64)
    tables = [torch.tensor([1, 0, -3, 5], device=backend.device).to(dtype) for dtype in dtypes]
    cube = backend.randn(2, 3, 4, 5).permute(3, 2, 1, 0)

    def score_mod(score, b, h, i, j):
        n = (i - 6) * torch.where(h == 0, 1, 2**27).int()
        unspecified = 1 // n + 1 % n + (n * 0 - 2**31) // (i - 7) + (1 / n).long() + (1 << n)
        return sum(table[n] for table in tables) + cube[i, -1, n.long(), h] + tables[0][unspecified] * 0

    q = torch.zeros(1, 13, 2, 64, dtype=torch.bfloat16, device=backend.device)
    _, lse = flash_ck.flash_attn_func(q, q[:, :1], q[:, :1], score_mod=score_mod, return_lse=True)

    def clamped(index, size):
        return min(max(index + size if index < 0 else index, 0), size - 1)

    for h, step in enumerate((1, 2**27)):
        for i in range(13):
            n = (i - 6) * step
            expected = sum(float(table[clamped(n, 4)]) for table in tables) + float(
                cube[min(i, 4), -1, clamped(n, 3), h]
            )
            assert lse[0, h, i].item() == pytest.approx(expected, abs=1e-3)


def test_a_function_just_under_the_limit(backend):
    def in_ranges(q, k, v, **_):
        return layouts.dense(q, k, v, mask_mod=key_ranges(1023))

    verify(backend, *backend.qkv(1, 9, 70, 1), in_ranges, attn_mask=torch.arange(70, device=backend.device) % 3 < 2)
