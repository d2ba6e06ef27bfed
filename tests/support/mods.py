"""Functions that the tests of score_mod and mask_mod share."""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import or_masks

import flash_ck


def attend(x, **mods):
    return flash_ck.flash_attn_func(x, x, x, **mods)


def crowded_mods(backend, batch=2, heads=4, tokens=150):
    gain = backend.rand(heads) + 0.5
    table = backend.randn(2 * tokens, heads).T
    documents = torch.randint(3, (batch, tokens), device=backend.device).sort().values

    def score_mod(score, b, h, i, j):
        return 4 * torch.tanh(score * gain[h] / 4) + table[h, j - i] - 0.01 * abs(i - j)

    def mask_mod(b, h, i, j):
        return (documents[b, i] == documents[b, j]) & ~(i % 50 == 7) | (j == h) & (i < 30)

    return {"score_mod": score_mod, "mask_mod": mask_mod}


# Functions of a score s in (-3, 3) and an integer n from -8 to 7.
FORMULAS = [
    "s + n", "2 - s", "n * s * s", "s / (n + 0.5)", "3 / (s + 4)", "-s", "+s", "abs(s)", "abs(abs(n))", "s.sign()",
    "s**3", "(s + 4) ** -2", "(s + 4) ** 0.5", "(s + 4) ** (s / 3)", "1.5**s", "(-s.abs() - 1) ** (n % 3).float()",
    "n**2", "2 ** (n + 8) % 7", "n // 3", "n // -3", "n % 3", "n % -3", "7 // (2 * n + 1)", "n.long() // 4",
    "n.fmod(3)", "n.div(3, rounding_mode='trunc')", "s.detach() // 0.75", "s % 0.75", "torch.fmod(s, 0.75)", "n / 3",
    "n & 5", "n | 1", "n ^ 3", "~n", "n << 2", "n >> 1", "(n * 2**30) >> 28", "(n.long() * 2**40) >> 38", "n < 1",
    "n <= 1", "1 < n", "n >= 1", "n == 1", "n != 1", "(n > 0) + (s > 0)", "(n > 0) * s", "(n > 0) ^ (s > 0)",
    "torch.logical_and(n, s > 0)", "n.logical_or(s > 0)", "torch.logical_not(n)", "(1 / n).isinf()", "s.isnan()",
    "torch.where(n > 0, s, 0.5)", "s.where(n > 0, -s)", "s.masked_fill(n > 2, 1)",
    "torch.where(s > 0, s.abs().sqrt(), n)", "torch.minimum(s, n)", "torch.max(s, s * s)", "torch.maximum(s, s)",
    "s.clamp(-1, 2)", "n.clamp(max=2)", "s.floor()", "s.ceil()", "s.trunc()", "s.round()", "(n / 2).round()",
    "s.long()", "s.to(torch.int32)", "n.bool()", "s.exp()", "s.exp2()", "s.expm1()", "(s + 4).log()", "(s + 4).log2()",
    "(s + 4).log10()", "(s + 3).log1p()", "(s + 4).rsqrt()", "(s + 4).reciprocal()", "s.square()", "s.sin()",
    "(9 * s).cos()", "(s / 3).tan()", "s.sinh()", "s.cosh()", "s.tanh()", "s.sigmoid()", "s.erf()", "F.relu(s)",
    "F.relu(s).sqrt()", "F.leaky_relu(s, 0.1)", "F.silu(s)", "F.softplus(s, 2)", "F.logsigmoid(s)", "F.gelu(s)",
    "F.gelu(s, approximate='tanh')", "s * s.detach()", "torch.add(s, n, alpha=2)", "torch.zeros_like(s)",
    "s.new_full((), 2.5)", "n.to(s.dtype)", "n.type_as(s)", "s * torch.tensor(0.25, device=s.device)",
    "s + torch.arange(16, device=s.device)[n]", "sum([s, n, s])",
]  # fmt: skip


def formulas_as_a_mod(formulas):
    """Head h computes formula h; the query chooses n."""

    def score_mod(score, b, h, i, j):
        result = score
        for head, formula in enumerate(formulas):
            result = torch.where(h == head, eval(formula, {"torch": torch, "F": F, "s": score, "n": i - 8}), result)
        return result

    return score_mod


def key_range(first):
    return lambda b, h, i, j: (j >= first) & (j < first + 2)


def key_ranges(count):
    """Four operations each."""
    return or_masks(*(key_range(3 * n) for n in range(count)))
