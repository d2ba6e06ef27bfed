"""score_mod and mask_mod under torch.compile and torch.export."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import flash_ck
from tests.support import layouts
from tests.support.mods import FORMULAS, attend, crowded_mods
from tests.support.verify import verify


def test_compiled_training(backend):
    torch.compiler.reset()
    compiled = torch.compile(layouts.dense, fullgraph=True, backend="inductor" if backend.is_gpu else "aot_eager")
    verify(backend, *backend.qkv(2, 150, 131, 4, 2), compiled, **crowded_mods(backend))


def test_every_operation_compiles():
    # The compiler of torch 2.11 hides the making of a tensor from the tracer, which then refuses it.
    formulas = [formula for formula in FORMULAS if "arange" not in formula or torch.__version__ >= "2.13"]
    functions = [eval(f"lambda s, n: {formula}", {"torch": torch, "F": F}) for formula in formulas]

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


def test_a_value_from_another_trace_in_the_same_graph_is_refused():
    def twice(x):
        kept = []
        attend(x, mask_mod=lambda b, h, i, j: kept.append(i - j) or j <= i)
        return attend(x, mask_mod=lambda b, h, i, j: i + j > abs(kept[0]))

    torch.compiler.reset()
    with pytest.raises((ValueError, torch._dynamo.exc.Unsupported), match="another trace"):
        torch.compile(twice, backend="eager")(torch.randn(1, 4, 2, 8))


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
