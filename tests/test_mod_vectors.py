"""Vectors within score_mod and mask_mod: rows of captured tensors, and what PyTorch does with them."""

import pytest
import torch

import flash_ck
from flash_ck.mods.trace import trace
from tests.support import layouts
from tests.support.verify import verify

# Functions of a score s, an index n from 0 to 3, floats x (4, 3) and m (4, 2, 3), integers t (4, 3), and w (3,).
FORMULAS = [
    "torch.dot(x[n], x[3 - n] * s)", "x[n] @ w", "(m[n] @ (x[n] + s))[1]", "(x[n, :2] @ m[n])[2]",
    "(m[n] @ m[0].t())[1, 0]", "torch.mv(m[n], w).prod()", "torch.linalg.vecdot(m[n], x[n]).sum()",
    "(t[n] == n.unsqueeze(-1)).any(dim=-1)", "(t[n] != 2).all()", "t[n].all(0)", "(t[n] > 0).sum()",
    "(t[n] * 2**30).sum() >> 30", "t[n].sum(dtype=torch.float32)", "(m[n] * s).mean((0, 1))",
    "m[n].sum(-1, keepdim=True)[1, 0]", "(x[n] * s).amax()", "m[n].amin(0)[2]", "(x[n] * s).max()",
    "torch.min(x[n] + s, w).sum()", "(m[n] * s).max(1).values[0]", "m[n].min(dim=0).indices[1]", "t[n].argmax()",
    "m[n].argmin()", "(x[n] * s).logsumexp(-1)", "(x[n] / 0).abs().neg().logsumexp(0).exp()",
    "(x[n] - s).norm()", "(x[n] * 0 * s).norm()", "x[n].norm(p=1)", "torch.linalg.vector_norm(x[n] * s, torch.inf)",
    "abs(x[n] - w).sum()", "abs(x[n]).sum()", "x[n].clamp(min=s).sum()", "torch.where(t[n] > 1, s, w).sum()",
    "(t[n].to(x[n, None]) / 2).sum(0)", "t[n].type_as(m[n]).sum()", "(s * w).tanh().sum()",
    "x[:, n % 3].sum()", "x[n, 1:].sum()", "m[n, ..., -1].sum()", "m[n][:, ::2].sum()", "m[n, None, 1].sum(1)[0]",
    "x[n, [2, 0]] @ w[:2]", "x[t[n]].sum(0)[1]", "x[t[n], t[3 - n] % 3] @ w", "m[n, :, t[n] % 3][1] @ w",
    "(x[n] + 1)[[2, 0]][0]", "(m[n] + 1)[..., None, 1:][1, 0, 0]", "m[n].view(3, 2)[1] @ w[:2]", "m[n].reshape(-1)[4]",
    "m[n].flatten().unflatten(0, (3, 2))[2, 0]", "m[n].permute(1, 0)[2, 1]", "m[n].transpose(0, 1).flip(0)[0, 1]",
    "x[n].roll(1) @ w", "s.expand(3) @ w", "x[n].repeat(2)[4]", "s[None, None].squeeze(0).squeeze()",
    "(x[n][:, None] * x[n])[0, 2]", "x[n].view_as(w) @ w", "m[n].diagonal().sum()", "x[n].narrow(0, 1, 2).sum()",
    "torch.stack([s, n, s * s]) @ w", "torch.cat([x[n], t[n]])[4] / 2", "x[n].chunk(2)[1].sum()", "x[n].split(2)[0][1]",
    "m[n].unbind(1)[2][0]", "sum(x[n] * s)", "sum(row[1] for row in m[n])", "(s.new_ones(2, 3) * w).sum()",
    "s.new_full((2,), 1.5).sum()", "torch.ones_like(x[n]).sum()", "(x[n, :1] * s) @ w[:1]", "x[n, :1] + s",
    "(x[n] * s).add_(w).sum()", "(t[n] + 1).add_(t[n].long()).sum()", "s.sum()", "s.max()",
]  # fmt: skip


def tables(device="cpu"):
    floats = {
        name: torch.randn(shape, device=device) + 1 for name, shape in {"x": (4, 3), "m": (4, 2, 3), "w": 3}.items()
    }
    return floats | {"t": torch.tensor([[0, 3, 3], [1, 2, 1], [3, 1, 0], [2, 2, 2]], device=device).int()}


def as_a_mod(formulas, captured):
    """Head h computes formula h, and the query is n."""
    functions = [eval(f"lambda s, n, x, m, w, t: {formula}") for formula in formulas]

    def score_mod(score, b, h, i, j):
        result = score
        for head, function in enumerate(functions):
            result = torch.where(h == head, function(score, i, **captured), result)
        return result

    return score_mod


def scores_and_slopes(score_mod, scores):
    """With one key, the LSE is the modified score, and the gradient of the bias is the slope."""
    q = torch.zeros(1, 4, len(scores), 64, dtype=torch.bfloat16, device=scores.device)
    bias = scores[..., None].clone().requires_grad_()
    _, lse = flash_ck.flash_attn_func(q, q[:, :1], q[:, :1], bias=bias, score_mod=score_mod, return_lse=True)
    return lse[0], torch.autograd.grad(lse.sum(), bias)[0][..., 0]


def test_every_operation_and_its_derivative():
    """They unroll into scalar operations, whose kernels test_mods.py checks."""
    captured, scores = tables(), torch.randn(len(FORMULAS), 4)
    wide = {name: x.double() if x.is_floating_point() else x for name, x in captured.items()}
    found, wrong = scores_and_slopes(as_a_mod(FORMULAS, captured), scores), []
    for head, formula in enumerate(FORMULAS):
        for n in range(4):
            s = scores[head, n].double().requires_grad_()
            value = eval(formula, {"torch": torch, "s": s, "n": torch.tensor(n).int(), **wide}).double().sum() + 0 * s
            exact = (value.item(), torch.autograd.grad(value, s)[0].item())
            if [x[head, n].item() for x in found] != pytest.approx(exact, rel=2**-14, abs=2**-14):
                wrong.append(formula)
    assert not wrong


def rotary_and_top_blocks(backend, tokens):
    """A product of two rows that are added to the scores, as in MLA, and a list of blocks for each query."""
    rope_q, rope_k = backend.randn(2, 2, tokens, 4) + 0.5, backend.randn(2, 1, tokens, 4) + 0.5
    chosen = torch.randint(tokens // 8, (2, 2, tokens, 3), device=backend.device)

    def score_mod(score, b, h, i, j):
        return score + 0.25 * torch.linalg.vecdot(rope_q[b, h, i].float(), rope_k[b, h // 2, j].float())

    def mask_mod(b, h, i, j):
        return (chosen[b, h, i] == (j // 8).unsqueeze(-1)).any(dim=-1)

    return {"score_mod": score_mod, "mask_mod": mask_mod}


def test_training(backend):
    verify(backend, *backend.qkv(2, 70, 70), **rotary_and_top_blocks(backend, 70))


def test_compiled_with_lengths_that_vary(use_backend):
    backend = use_backend("torch")
    torch.compiler.reset()
    compiled = torch.compile(layouts.dense, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (24, 41):
            verify(
                backend, *backend.qkv(2, tokens, tokens), compiled, train=(), **rotary_and_top_blocks(backend, tokens)
            )


def test_what_the_compiler_hides_from_the_recorder():
    """It puts `abs` and unpacking straight into its graph."""
    formulas = ["abs(x[n] - w).sum()", "sum(abs(x[n]))", "sum(row[1] for row in m[n])", "m[n].min(0).indices[1]"]
    score_mod, x = as_a_mod(formulas, tables()), torch.randn(1, 4, len(formulas), 8)
    torch.compiler.reset()
    compiled = torch.compile(flash_ck.flash_attn_func, fullgraph=True, backend="eager")
    results = [f(x, x, x, score_mod=score_mod, return_lse=True) for f in (compiled, flash_ck.flash_attn_func)]
    torch.testing.assert_close(*results)


def changed_through_a_view(s, n, x, **_):
    row = x[n] * s
    first = row[:1]
    first += 1
    return row.sum()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x[n] * s", r"its result.*\(3,\).*one element"),
        ("x[n].sort().values[0]", "sort"),
        ("(x[n] * s)[n]", "only a captured tensor"),
        ("x[n, :n].sum()", "slice"),
        ("x[n, 3:].sum()", "empty"),
        ("x[t[n] > 0].sum()", "integer"),
        ("x[n] @ w[:2]", "cannot be multiplied"),
        ("torch.dot(m[n], w)", "one axis"),
        ("(x[n] + w[:2]).sum()", "add.*size"),
        ("x[n].sum(1)", "sum.*range"),
        ("x[n].view(torch.int32).sum()", "dtype"),
        ("x[n].norm(p=3)", "order"),
        ("s.add_(w).sum()", "cannot be stored"),
        ("x[n].add_(1).sum()", "change a captured"),
        ("torch.tensor([s, s]).sum()", "sequence"),
        ("changed_through_a_view(s, n, x)", "in place"),
    ],
)
def test_refusals_name_the_cause(formula, message):
    with pytest.raises(ValueError, match=f"score_mod.*{message}"):
        trace(as_a_mod([formula], tables()), None, torch.device("cpu"))


@pytest.mark.parametrize(
    "formula",
    ["x[n].sum()", "x[:, :4000] * s", "s.expand(10**9).sum()", "x[n, :1100] @ x[0, :1100]", "x[n, :4000, None] * w"],
)
def test_each_element_counts_towards_the_limit(formula):
    """A billion elements would take an hour to unroll."""
    captured = tables() | {"x": torch.ones(()).expand(10**6, 10**9)}
    with pytest.raises(ValueError, match="more than 4096 operations"):
        trace(as_a_mod([formula], captured), None, torch.device("cpu"))
