"""score_mod and mask_mod. Each function is a kernel of its own, so few run on every backend, and they are crowded."""

import functools
import itertools
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import and_masks, or_masks

import flash_ck
from flash_ck.mods import device_source, eager
from flash_ck.mods.eager import EagerRecorder
from flash_ck.mods.recorder import Recorder
from flash_ck.mods.trace import trace
from tests.support import layouts
from tests.support.verify import verify

CPU = torch.device("cpu")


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
SCORES = [-2.875, -1.25, -0.375, 0.25, 0.625, 1.125, 2.375, 2.875]


def formulas_as_a_mod(formulas):
    """Head h computes formula h; the query chooses n."""

    def score_mod(score, b, h, i, j):
        result = score
        for head, formula in enumerate(formulas):
            result = torch.where(h == head, eval(formula, {"torch": torch, "F": F, "s": score, "n": i - 8}), result)
        return result

    return score_mod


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


OFFSET = 1


def test_whatever_a_function_reads_is_read_at_every_call(monkeypatch):
    x, settings, table = torch.randn(1, 9, 2, 8), {"width": 2}, torch.randn(9)

    def mask_mod(b, h, i, j):
        return (j <= i + OFFSET) & (j >= i - settings["width"])

    def check(function):
        expected = attend(x, window_size=(settings["width"], OFFSET), bias=2 * table)
        torch.testing.assert_close(
            function(x, score_mod=lambda s, b, h, i, j: s + (2 * table)[j], mask_mod=mask_mod), expected
        )

    for function in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager")):
        check(function)
        settings["width"] += 1
        check(function)
        monkeypatch.setitem(globals(), "OFFSET", OFFSET + 1)
        check(function)
        table = torch.randn(9)
        check(function)


def test_a_step_that_is_looked_up_is_the_one_that_would_be_written(monkeypatch):
    tables = [torch.ones(9), torch.ones(9).int(), torch.ones(3, 9), torch.ones(0)]
    mods = [formulas_as_a_mod([formula]) for formula in FORMULAS if "arange" not in formula]
    # Python holds some of these numbers to be equal.
    mods += [lambda s, b, h, i, j, x=x: i * x for x in (1, 1.0, True, 0.0, -0.0, math.nan, 2**40)]
    mods += [lambda s, b, h, i, j: s.clamp(max=i, min=0) * b.new_ones((), dtype=torch.bool) + i.to(torch.float16)]
    mods += [lambda s, b, h, i, j, t=t: t[(-1, j)[-t.dim() :]] + tables[0][i] + tables[2][h][j] for t in tables]

    def traces():
        return [(text, [x.shape for x in captured]) for text, captured in (trace(mod, None, CPU) for mod in mods)]

    first, again = traces(), traces()
    monkeypatch.setattr(EagerRecorder, "__torch_function__", Recorder.__torch_function__)
    monkeypatch.setattr(eager, "_PROGRAMS", {})
    assert first == again == traces()


def test_a_function_that_reads_only_names_is_not_run_again(monkeypatch):
    def mask_mod(documents, width):
        def near(i, j, width=width):
            return abs(i - j) <= width + OFFSET

        return lambda b, h, i, j: (documents[b, i] == documents[b, j]) & near(i, j)

    text, _ = trace(None, mask_mod(torch.ones(2, 9), 3), CPU)
    monkeypatch.delattr(eager, "EagerRecorder")
    again, (captured,) = trace(None, mask_mod(documents := torch.ones(5, 40), 3), CPU)
    assert again == text and captured is documents


def test_a_program_that_is_remembered_is_the_one_that_would_be_recorded(monkeypatch):
    def mods(x, y):
        def helper(i):
            return i * y

        helper.factor = y
        yield lambda s, b, h, i, j: s * x + helper(j) + OFFSET
        yield lambda s, b, h, i, j: s * x + helper.factor
        yield lambda s, b, h, i, j, x=x, y=y: x[i] - y[j]
        yield lambda s, b, h, i, j, *, y=y: s * y
        yield lambda s, b, h, i, j: x[i] if y else x[j]
        yield lambda s, b, h, i, j: (x + 1)[i]
        yield lambda s, b, h, i, j: x

    def outcome(record, *arguments):
        try:
            text, captured = record(*arguments)
        except (ValueError, TypeError, RuntimeError) as error:
            return str(error)
        return text, [x.tolist() for x in captured]

    values = [1, 1.0, True, 0.0, -0.0, torch.ones(1), torch.zeros(1), torch.rand(3), torch.rand(3), torch.ones(0)]
    values += [torch.ones(3).int(), torch.ones(3, 2), torch.ones(3, requires_grad=True), torch.ones(3, device="meta")]
    for offset, x, y in itertools.product((1, 2), values, values):
        monkeypatch.setitem(globals(), "OFFSET", offset)
        for mod in mods(x, y):
            assert outcome(trace, mod, None, CPU) == outcome(EagerRecorder(CPU).record, mod, None)


def test_another_tracer_never_sees_the_stand_ins():
    def doubled(x):
        trace(None, lambda b, h, i, j: j <= i, CPU)
        return 2 * x

    nodes = make_fx(doubled)(torch.ones(1)).graph.nodes
    assert [node.op for node in nodes] == ["placeholder", "call_function", "output"]


def test_only_the_function_decides_the_source():
    def source(table, factor):
        return device_source(trace(lambda s, b, h, i, j: s * factor + table[j], None, CPU)[0])

    assert source(torch.randn(9), 2) == source(torch.randn(40)[::2], 2)
    assert len({source(torch.randn(9), 2), source(torch.randn(9), 2.0000005), source(torch.randn(9).half(), 2)}) == 3
    assert device_source("") == ""


def test_flex_attentions_idioms():
    x, lengths = torch.randn(2, 9, 2, 8), torch.tensor([[3, 4], [5, 0]])

    def score_mod(score, b, h, i, j):
        score += torch.exp2(-(h + 1) * 8.0 / 2) * (j - i)
        return torch.where(i >= j, score, -float("inf"))

    mask_mod = and_masks(or_masks(lambda b, h, i, j: j < lengths[b][h], lambda b, h, i, j: i == j), lambda *_: True)
    visible = (torch.arange(9) < lengths[..., None, None]) | torch.eye(9, dtype=torch.bool)
    expected = attend(x, causal=True, alibi_slopes=torch.tensor([2**-4, 2**-8]), attn_mask=visible)
    torch.testing.assert_close(attend(x, score_mod=score_mod, mask_mod=mask_mod), expected)


def test_a_captured_tensor_changed_before_the_backward_pass_is_noticed():
    table = torch.ones(9)
    out = attend(torch.randn(1, 9, 2, 8, requires_grad=True), score_mod=lambda s, b, h, i, j: s * table[j])
    table += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


def test_an_empty_call_may_capture_an_empty_tensor():
    table = torch.empty(0)
    assert attend(torch.randn(1, 0, 2, 8), score_mod=lambda s, b, h, i, j: s + table[j]).shape == (1, 0, 2, 8)


TABLE = torch.ones(4, 4)


def stale_alias(s, b, h, i, j):
    s.mul_(2)
    return s


@pytest.mark.parametrize(
    ("mod", "message"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), "lgamma"),
        (lambda s, b, h, i, j: s.round(decimals=1), "round"),
        (lambda s, b, h, i, j: s if i > j else -s, "torch.where"),
        (lambda s, b, h, i, j: math.exp(s), "math"),
        (lambda s, b, h, i, j: s + TABLE[h], "one element"),
        (lambda s, b, h, i, j: s + TABLE[h:, 0], "slice"),
        (lambda s, b, h, i, j: s + TABLE[h, i, j], "3 axes"),
        (lambda s, b, h, i, j: s + TABLE[h, i / 2], "integer"),
        (lambda s, b, h, i, j: s + TABLE.cfloat()[h, i], "complex64"),
        (lambda s, b, h, i, j: s + TABLE.view(1, 1, 1, 4, 4)[0, 0, 0, h, i], "4 axes"),
        (lambda s, b, h, i, j: s + sum((TABLE + n)[h, i] for n in range(9)), "8 tensors"),
        (lambda s, b, h, i, j: TABLE[0, 0].add_(s), "change a captured"),
        (lambda s, b, h, i, j: None, "its result"),
        (stale_alias, "in place"),
        (lambda s, b, h, i, j: (i - j).div_(2), "cannot be stored in torch.int32"),
        (lambda s, b, h, i, j: F.gelu(s, approximate="fast"), "approximate"),
    ],
)
def test_refusals_name_the_cause(mod, message):
    with pytest.raises(ValueError, match=f"score_mod.*{message}"):
        attend(torch.randn(1, 4, 2, 8), score_mod=mod)


def test_other_refusals():
    x = torch.randn(1, 4, 2, 8)
    with pytest.raises(TypeError, match="mask_mod must be a function"):
        attend(x, mask_mod=TABLE)
    with pytest.raises(ValueError, match=r"mask_mod.*bool"):
        attend(x, mask_mod=lambda b, h, i, j: i / 2)


def test_compiled_training(backend):
    torch.compiler.reset()
    compiled = torch.compile(layouts.dense, fullgraph=True, backend="inductor" if backend.is_gpu else "aot_eager")
    verify(backend, *backend.qkv(2, 150, 131, 4, 2), compiled, **crowded_mods(backend))


def test_every_operation_compiles():
    # The compiler of torch 2.11 hides the making of a tensor from the tracer, which then refuses it.
    formulas = [formula for formula in FORMULAS if "arange" not in formula or torch.__version__ >= "2.13"]
    functions = [eval(f"lambda s, n: {formula}") for formula in formulas]

    def score_mod(score, b, h, i, j):
        result = score
        for head, function in enumerate(functions):
            result = torch.where(h == head, function(score.clamp(-2.5, 2.5), i - 8), result)
        return result

    x = torch.randn(1, 16, len(FORMULAS), 8)
    compiled = torch.compile(attend, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, score_mod=score_mod), attend(x, score_mod=score_mod))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch 2.8 runs the function eagerly instead")
def test_a_graph_break_inside_a_function_is_refused():
    def score_mod(score, b, h, i, j):
        torch._dynamo.graph_break()
        return score

    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
        torch.compile(attend, backend="eager")(torch.randn(1, 9, 2, 8), score_mod=score_mod)


@pytest.mark.skipif(torch.__version__ >= "2.9", reason="later releases refuse it")
def test_a_function_with_a_graph_break_runs_eagerly():
    def attend_within(x, width):
        def mask_mod(b, h, i, j):
            distance = i - j
            torch._dynamo.graph_break()
            return (distance <= width) & (j <= i)

        return attend(x, mask_mod=mask_mod)

    torch.compiler.reset()
    x, compiled = torch.randn(1, 9, 2, 8), torch.compile(attend_within, backend="eager")
    for width in (1, 3, 1):
        torch.testing.assert_close(compiled(x, width), attend(x, window_size=(width, 0)))


def test_a_function_that_is_itself_compiled():
    x, table = torch.randn(1, 9, 2, 8), torch.randn(9)

    def score_mod(score, b, h, i, j):
        return score + table[i - j] * (j - h)

    compiled = torch.compile(score_mod, backend="eager")
    for _ in range(2):
        assert torch.equal(attend(x, score_mod=compiled), attend(x, score_mod=score_mod))


def test_a_length_that_varies_brings_no_new_graph():
    def attend_to_the_end(x):
        return attend(x, mask_mod=lambda b, h, i, j: j >= x.shape[1] - 3)

    compiled = torch.compile(attend_to_the_end, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (9, 20):
            x = torch.randn(3, length, 2, 8)
            torch.testing.assert_close(compiled(x), flash_ck.flash_attn_func(x, x[:, -3:], x[:, -3:]))


def test_an_int_that_varies_keeps_all_of_its_bits(backend):
    def within(q, k, v, width):
        return layouts.dense(q, k, v, mask_mod=lambda b, h, i, j: (i - j < width) & (j <= i))

    torch.compiler.reset()
    compiled = torch.compile(within, fullgraph=True, backend="inductor" if backend.is_gpu else "aot_eager")
    q, k, v = backend.qkv(1, 20, 20)
    for width in (4, 8, sys.maxsize, 2**32 + 2, 5):
        window = (min(width, 20) - 1, 0)
        verify(backend, q, k, v, lambda q, k, v, w=width, **_: compiled(q, k, v, w), window_size=window, train=())


def test_an_exported_length_keeps_all_of_its_bits():
    class Within(torch.nn.Module):
        def forward(self, x):
            width = x.shape[1] * 2**28
            return attend(x, mask_mod=lambda b, h, i, j: i - j < width)

    shapes = {"x": {1: torch.export.Dim("length")}}
    program = torch.export.export(Within(), (torch.randn(2, 3, 2, 8),), dynamic_shapes=shapes)
    x = torch.randn(2, 16, 2, 8)
    torch.testing.assert_close(program.module()(x), attend(x))


def key_range(first):
    return lambda b, h, i, j: (j >= first) & (j < first + 2)


def key_ranges(count):
    """Four operations each."""
    return or_masks(*(key_range(3 * n) for n in range(count)))


def test_a_function_just_under_the_limit(backend):
    def in_ranges(q, k, v, **_):
        return layouts.dense(q, k, v, mask_mod=key_ranges(1023))

    verify(backend, *backend.qkv(1, 9, 70, 1), in_ranges, attn_mask=torch.arange(70, device=backend.device) % 3 < 2)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_function_past_the_limit_is_refused(nested, compiled):
    mask_mod = functools.reduce(or_masks, map(key_range, range(5000))) if nested else key_ranges(1025)
    torch.compiler.reset()
    function = torch.compile(attend, backend="eager") if compiled else attend
    with pytest.raises(RuntimeError if compiled else ValueError, match=r"mask_mod .* more .* look them up in a tensor"):
        function(torch.randn(1, 9, 2, 8), mask_mod=mask_mod)


@pytest.mark.parametrize("use", ["kept", "kept > j", "abs(kept) > j", "TABLE[kept, 0] > 0", "row[0] > 0", "j < row[j]"])
def test_a_value_from_another_trace_is_refused(use):
    earlier = {"TABLE": TABLE}

    def keeping(b, h, i, j):
        earlier.update(kept=i - j, row=TABLE[h])
        return j <= i

    def using(b, h, i, j):
        return (i + j > 0) & eval(use, {**earlier, "j": j})

    x = torch.randn(1, 4, 2, 8)
    attend(x, mask_mod=keeping)
    with pytest.raises(ValueError, match="another trace"):
        attend(x, mask_mod=using)
    with pytest.raises(ValueError, match="another trace"):
        attend(x, score_mod=lambda s, *indices: s + keeping(*indices), mask_mod=using)


def test_a_value_from_another_trace_in_the_same_graph_is_refused():
    def twice(x):
        kept = []
        attend(x, mask_mod=lambda b, h, i, j: kept.append(i - j) or j <= i)
        return attend(x, mask_mod=lambda b, h, i, j: i + j > abs(kept[0]))

    torch.compiler.reset()
    with pytest.raises((ValueError, torch._dynamo.exc.Unsupported), match="another trace"):
        torch.compile(twice, backend="eager")(torch.randn(1, 4, 2, 8))


def test_a_helper_that_remembers_its_arguments_never_meets_them_again():
    @functools.cache
    def distance(i, j):
        return i - j

    x = torch.randn(1, 9, 2, 8)
    torch.testing.assert_close(attend(x, mask_mod=lambda b, h, i, j: distance(i, j) >= 0), attend(x, causal=True))
    banded = attend(x, mask_mod=lambda b, h, i, j: (j <= i) & (distance(i, j) <= 2))
    torch.testing.assert_close(banded, attend(x, window_size=(2, 0)))


class Biased(torch.nn.Module):
    def forward(self, x, table):
        return attend(x, score_mod=lambda s, b, h, i, j: s + table[abs(i - j)])


def test_an_exported_graph_runs_in_another_process(tmp_path):
    inputs = (torch.randn(1, 9, 2, 8), torch.randn(9))
    torch.export.save(torch.export.export(Biased(), inputs), tmp_path / "model.pt2")
    torch.save((inputs, Biased()(*inputs)), tmp_path / "data.pt")
    script = f"""
import torch, flash_ck
inputs, expected = torch.load({str(tmp_path / "data.pt")!r})
assert torch.equal(torch.export.load({str(tmp_path / "model.pt2")!r}).module()(*inputs), expected)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_exported_graph_refuses_a_tensor_of_another_dtype():
    x, table = torch.randn(1, 9, 2, 8), torch.randn(9)
    with pytest.raises(ValueError, match=r"captured tensor must be torch\.float32"):
        torch.export.export(Biased(), (x, table), strict=True).module()(x, table.half())
