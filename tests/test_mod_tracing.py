"""Tracing score_mod and mask_mod: what is read, what is remembered, and what is refused."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import and_masks, or_masks

from flash_ck.mods import device_source, eager
from flash_ck.mods.eager import EagerRecorder
from flash_ck.mods.recorder import Recorder
from flash_ck.mods.trace import trace
from tests.support.mods import FORMULAS, attend, formulas_as_a_mod, key_range, key_ranges

CPU = torch.device("cpu")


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


def test_a_helper_that_remembers_its_arguments_never_meets_them_again():
    @functools.cache
    def distance(i, j):
        return i - j

    x = torch.randn(1, 9, 2, 8)
    torch.testing.assert_close(attend(x, mask_mod=lambda b, h, i, j: distance(i, j) >= 0), attend(x, causal=True))
    banded = attend(x, mask_mod=lambda b, h, i, j: (j <= i) & (distance(i, j) <= 2))
    torch.testing.assert_close(banded, attend(x, window_size=(2, 0)))
