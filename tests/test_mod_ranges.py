"""Each operation of a mod, and its derivative, against PyTorch over the whole range of its operands."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import flash_ck
from flash_ck.backends import select
from flash_ck.mods import device_source, interpreter, program
from flash_ck.mods.trace import trace
from flash_ck.rtc import Kernel

# Of the floats x and y. The derivative is by x.
OF_FLOATS = [
    "x + y", "x - y", "x * y", "x / y", "y / x", "x / 3", "x / 3e38", "x.reciprocal()", "-x", "abs(x)", "x.sign()",
    "x // y", "x % y", "y % x", "x.fmod(y)", "x % 0.75", "x // -3", "x.div(y, rounding_mode='trunc')",
    "(x.floor() / 7).floor()", "x.floor()", "x.ceil()", "x.trunc()", "x.round()", "x.half()", "x.to(torch.bfloat16)",
    "x.bool()", "x.clamp(-2e9, 2e9).int()", "x.clamp(-9e18, 9e18).long()", "x < y", "x <= y", "x == y", "x != y",
    "x.isnan()", "x.isinf()", "x.isfinite()", "x.logical_xor(y)", "x.minimum(y)", "y.minimum(x)", "x.maximum(y)",
    "y.maximum(x)", "x.clamp(-0.7, 2.1)", "x.clamp(min=y)", "y.clamp(max=x)", "x.where(x < y, y)", "x.square()",
    "x**3", "x**-2", "x**0.5", "x**-0.5", "x**1.7", "x**101", "x**y", "y**x", "0.999**x", "1**x", "0**x", "(-2) ** x",
    "x.sqrt()", "x.rsqrt()", "x.exp()", "x.exp2()", "x.expm1()", "x.log()", "x.log2()", "x.log10()", "x.log1p()",
    "x.sin()", "x.cos()", "x.tan()", "x.sinh()", "x.cosh()", "x.tanh()", "x.erf()", "x.sigmoid()", "F.logsigmoid(x)",
    "F.relu(x)", "F.leaky_relu(x)", "F.silu(x)", "F.softplus(x)", "F.softplus(x, 3, 5)", "F.gelu(x)",
    "F.gelu(x, approximate='tanh')",
]  # fmt: skip
# Of the integers x and y, where y is not 0.
OF_INTEGERS = [
    "x + y", "x - y", "x * y", "-x", "abs(x)", "x.sign()", "x // y", "x % y", "x.fmod(y)", "x // 7", "x % -7",
    "x.div(y, rounding_mode='trunc')", "x & y", "x | y", "x ^ y", "~x", "x << y", "x >> y", "x**3", "2**y", "x < y",
    "x <= y", "x == y", "x.minimum(y)", "x.maximum(y)", "x.clamp(-5, 2**30)", "x.int()", "x.long() * 2**33", "x.bool()",
    "x.float()", "x.bfloat16()", "x / y", "x < 0.5",
]  # fmt: skip

RELATIVE, NEARLY_SUBNORMAL = 2**-14, 2**-110
# Absolute errors, where PyTorch's own formula subtracts nearly equal numbers.
CANCELLING_VALUES = {"gelu": 2**-19}
CANCELLING_SLOPES = dict.fromkeys(("expm1", "x.sigmoid", "x.tanh", "silu", "gelu"), 2**-18)
HARDWARE_TANH = 2**-10

# No softmax keeps a score that is tiny, huge or NaN, so this kernel calls the functions by themselves.
KERNEL = """
#include "attention/score.h"
namespace flash_ck {
FUNCTIONS
struct Sweep {
  using Params = AttentionParams;
  using Shared = None;
  static constexpr int kThreads = 64, kOccupancy = 1;
  static DEVICE void run(const Params& params, None&) {
    for (int i = thread_index(); i < params.batch; i += kThreads) {
      const float x = ((const float*)params.q.data)[i];
      Dual* out = (Dual*)params.out.data + i;
      CALLS
    }
  }
};
}
FLASH_CK_KERNEL(sweep, flash_ck::Sweep)
"""


def function_of(formula):
    return eval(f"lambda x, y: {formula}", {"torch": torch, "F": F})


def floats():
    """Every pair of the special values, then pairs that are drawn from each scale."""
    special = [0.0, 1e-30, 0.1, 0.5, 1.0, 2.0, 2.5, 3.0, 21.0, 88.5, 89.2, 65520.0, 2.0**24 - 1, 3.4e38, math.inf]
    pairs = torch.tensor(list(itertools.product([*special, *(-x for x in special[1:]), math.nan], repeat=2))).T
    signs = torch.randn(2, 256).sign()
    anywhere, middling = (signs * torch.empty(2, 256).uniform_(-e, e).exp2() for e in (125, 12))
    near_one = torch.stack([1 + signs[0] * torch.empty(256).uniform_(-24, -1).exp2(), middling[1] * 8])
    near_zeros_of_sin_and_cos = (torch.empty(2, 256).uniform_(0, 20).exp2().double().round() * math.pi / 2).float()
    drawn = [anywhere, middling, near_one, near_zeros_of_sin_and_cos, 6 * torch.randn(2, 256)]
    return torch.cat([pairs, *drawn], 1)


def integers(dtype):
    bits = torch.iinfo(dtype).bits
    special = [0, 1, -1, 2, -3, 31, 32, 63, 64, 2**24 + 1, 2**31 - 1, -(2**31), 2 ** (bits - 1) - 1, -(2 ** (bits - 1))]
    pairs = torch.tensor(list(itertools.product(special, special[1:]))).T
    drawn = torch.randint(-(2**63), 2**63 - 1, (2, 256)) >> torch.randint(64 - bits, 64, (2, 256))
    x, y = torch.cat([pairs, drawn], 1).to(dtype)
    return x, y.masked_fill((y == 0) | ((y == -1) & (x == torch.iinfo(dtype).min)), 5)  # on which PyTorch traps


def pytorchs(formula, x, y, dtype):
    """The value and the slope."""
    x = x.to(dtype, copy=True).requires_grad_()
    value = function_of(formula)(x, y.to(dtype))
    has_slope = value.requires_grad and "//" not in formula
    return value.detach().double(), (torch.autograd.grad(value.sum(), x)[0] if has_slope else 0 * x.detach()).double()


def near(found, expected, absolute):
    return torch.isclose(found.double().cpu(), expected, RELATIVE, absolute, equal_nan=True)


def complaint(formula, wrong, x, y, found, expected):
    rows = torch.stack([t.detach().cpu().double() for t in (x, y, found, expected)], 1)[wrong]
    return [f"{formula}: at {int(wrong.sum())}, such as (x, y, found, expected) = {rows[:3].tolist()}"] * len(rows[:1])


def interpreted(programs, x, y):
    """A value and a slope for each program."""
    arguments = {"score": x, "query": torch.arange(len(x))}
    results = (interpreter.evaluate(program.parse(text)[:2], arguments, [y]) for text in programs)
    return [[result.expand_as(x) for result in pair] for pair in results]


def compiled(programs, x, y):
    functions = "\n".join(f"struct F{n} {{ {device_source(text)} }};" for n, text in enumerate(programs))
    call = "out[{0} * params.batch] = F{0}::Mods::score(x, 0, 0, i, 0, params.captured);"
    source = KERNEL.replace("FUNCTIONS", functions).replace("CALLS", "\n".join(map(call.format, range(len(programs)))))
    kernel, device = Kernel("sweep", source, 64, "AttentionParams"), select(x).device
    out = x.new_empty(len(programs), len(x), 2)
    pointers = {"q.data": x.data_ptr(), "captured.0.data": y.data_ptr(), "out.data": out.data_ptr()}
    params = kernel.pack({"batch": len(x), "captured.0.sizes.0": len(y), "captured.0.strides.0": 1, **pointers})
    device.load([kernel], "a sweep")[0].launch(params, 1, kernel.threads, 0)
    return out.mT


def allowance(formula, allowances):
    return max([NEARLY_SUBNORMAL, *(error for name, error in allowances.items() if name in formula)])


def test_operations_on_floats(backend):
    x, y = floats()
    mods = [lambda s, b, h, i, j, function=function: function(s, y[i]) for function in map(function_of, OF_FLOATS)]
    programs = [trace(mod, None, y.device)[0] for mod in mods]
    results = (compiled if backend.has_kernels else interpreted)(programs, x.to(backend.device), y.to(backend.device))

    wrong = []
    for formula, (value, slope) in zip(OF_FLOATS, results, strict=True):
        # fp32 has its own answer where it overflows, or rounds a constant or a quotient.
        (exact, exact_slope), (single, single_slope) = (pytorchs(formula, x, y, t) for t in (torch.float64, x.dtype))
        value_error, slope_error = allowance(formula, CANCELLING_VALUES), allowance(formula, CANCELLING_SLOPES)
        if formula == "x.tanh()" and backend.is_gpu:
            value_error, slope_error = HARDWARE_TANH, 2 * HARDWARE_TANH

        right = near(value, exact, value_error) | near(value, single, value_error)
        right |= x.isnan() & formula.endswith((".int()", ".long()"))  # which PyTorch leaves open
        wrong += complaint(formula, ~right, x, y, value, exact)

        right = near(slope, exact_slope, slope_error) | near(slope, single_slope, slope_error)
        has_slope = torch.stack([x, y, single, single_slope]).isfinite().all(0)
        wrong += complaint(f"the slope of {formula}", ~right & has_slope, x, y, slope, exact_slope)
    assert not wrong, "\n".join(wrong)


def attend_to_one_key(backend, queries, heads, **options):
    """The LSE, which is then the score itself: (heads, queries)."""
    q = torch.zeros(1, queries, heads, 32, dtype=torch.bfloat16, device=backend.device)
    return flash_ck.flash_attn_func(q, q[:, :1], q[:, :1], return_lse=True, **options)[1][0]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_operations_on_integers(backend, dtype):
    """The mask compares each result with PyTorch's, so that no bit is lost on the way out."""
    x, y = integers(dtype)
    results = [function_of(formula)(x, y) for formula in OF_INTEGERS]
    whole, real = (torch.stack([r.to(t) for r in results]).to(backend.device) for t in (torch.int64, torch.float32))
    x, y = x.to(backend.device), y.to(backend.device)

    def mask_mod(b, h, i, j):
        agrees = h < 0
        for head, formula in enumerate(OF_INTEGERS):
            result = function_of(formula)(x[i], y[i])
            if result.is_floating_point():
                agrees |= (h == head) & ((result - real[h, i]).abs() <= result.abs() * 2**-23)
            else:
                agrees |= (h == head) & (result == whole[h, i])
        return agrees

    agreed = attend_to_one_key(backend, len(x), len(OF_INTEGERS), mask_mod=mask_mod).isfinite()
    assert [formula for formula, row in zip(OF_INTEGERS, agreed, strict=True) if not row.all()] == []


def test_every_value_of_the_small_dtypes_is_read_exactly(backend):
    bits = torch.arange(-(2**15), 2**15, 37, device=backend.device).short()
    bits = torch.cat([bits, bits.new_tensor([0, 1, -1, 0x7C00, 0x7F80, 0x7FFF])])
    tables = [bits.view(torch.float16), bits.view(torch.bfloat16), bits, bits.char(), bits.byte(), bits % 2 == 0]
    expected = torch.stack([table.float() for table in tables])

    def mask_mod(b, h, i, j):
        agrees = h < 0
        for head, table in enumerate(tables):
            agrees |= (h == head) & ((table[i] == expected[h, i]) | (table[i].isnan() & expected[h, i].isnan()))
        return agrees

    assert attend_to_one_key(backend, len(bits), len(tables), mask_mod=mask_mod).isfinite().all()
