"""Conversions, addends, the band and the schedule, each alone in a small kernel that the simulator runs."""

import ctypes
import itertools
import math

import pytest
import torch

from flash_ck.rtc.toolchain import simulator
from flash_ck.rtc.toolchain.targets import find_target
from tests.toolchains import require_host_compiler

FP8 = {"e4m3": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz}

KERNEL = """
#include "attention/schedule.h"
#include "tile/addends.h"
namespace flash_ck {
struct Map {
  struct Params { const int* in; int* out; i64 rows, inputs, outputs; };
  using Shared = None;
  static constexpr int kThreads = kWaveSize, kOccupancy = 1;
  static DEVICE void run(const Params& params, None&) {
    for (i64 row = thread_index(); row < params.rows; row += kThreads) {
      const int* in = params.in + row * params.inputs;
      int* out = params.out + row * params.outputs;
      BODY
    }
  }
};
}
FLASH_CK_KERNEL(map, flash_ck::Map)
"""


def map_rows(body, inputs, outputs, target="gfx942"):
    """Runs `body` on each row of 32-bit words, `in`, and gives the rows of words that it wrote to `out`."""
    require_host_compiler()
    target = find_target(target)
    inputs = inputs.reshape(len(inputs), -1).contiguous().view(torch.int32)
    results = torch.zeros(len(inputs), outputs, dtype=torch.int32)
    simulate = ctypes.CDLL(simulator.build_kernel(KERNEL.replace("BODY", body), target)).flash_ck_simulate
    simulate.restype = ctypes.c_char_p
    params = (ctypes.c_int64 * 5)(inputs.data_ptr(), results.data_ptr(), *inputs.shape, outputs)
    assert simulate(params, 1, target.wave_size) is None
    return results


def assert_same(actual, expected):
    """Zeros of the same sign, and NaN where there is NaN."""
    actual, expected = actual.float(), expected.float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert (actual.signbit() == expected.signbit())[~expected.isnan()].all()


def around_every_bfloat16():
    """Floats on, beside and halfway between the values of bf16, among which are all of fp8's values and ties."""
    tops = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    bottoms = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    return (tops[:, None] | bottoms).flatten().view(torch.float32)


@pytest.mark.parametrize("name", FP8)
def test_every_pair_of_fp8_values_widens_exactly(name):
    """On gfx942 one dialect is the hardware's, and the other is widened in software."""
    body = f"""out[0] = widen_fp8<bf16, {name}, false>(*in), out[1] = widen_fp8<bf16, {name}, true>(*in);
               out[2] = widen_fp8<f16, {name}, false>(*in), out[3] = widen_fp8<f16, {name}, true>(*in);
               out[4] = bit_cast<int>(to_float({name}{{u8(*in)}}));"""
    pairs = torch.cartesian_prod(torch.arange(256), torch.arange(256))
    stored = torch.cat([pairs, pairs.flip(0)], 1).to(torch.uint8).view(FP8[name])
    words = map_rows(body, stored, 5)
    assert_same(words[:, :2].contiguous().view(torch.bfloat16), stored)
    assert_same(words[:, 2:4].contiguous().view(torch.float16), stored)
    assert_same(words[:, 4].view(torch.float32), stored[:, 0])


@pytest.mark.parametrize("name", FP8)
def test_fp8_rounds_to_nearest_even_and_saturates(name):
    x, largest = around_every_bfloat16(), torch.finfo(FP8[name]).max
    narrowed = map_rows(f"*out = from_float<{name}>(bit_cast<float>(*in)).bits;", x, 1)
    assert_same(narrowed[:, 0].to(torch.uint8).view(FP8[name]), x.clamp(-largest, largest).to(FP8[name]))


def test_bfloat16_rounds_to_nearest_even():
    """An operand's rounding is the kernels' own, and spares the test for a NaN whose carry would overflow."""
    x = around_every_bfloat16()
    x = torch.cat([x[~x.isnan()], torch.tensor([math.nan, -math.nan])]).view(-1, 2)
    body = """auto value = [&](int i) { return bit_cast<float>(in[i]); };
              out[0] = pack_operand_word<bf16>(0, value), out[1] = pack_word<bf16>(0, value);"""
    for rounded in map_rows(body, x, 2).view(torch.bfloat16).split(2, 1):
        assert_same(rounded, x.bfloat16())


def test_an_addend_is_the_exact_sum_of_its_terms():
    x = torch.randn(4096, 2) * 2.0 ** torch.randint(-60, 60, (4096, 2))
    body = "*reinterpret_cast<Addends*>(out) = Addends::of(bit_cast<float>(in[0]), bit_cast<float>(in[1]));"
    terms = map_rows(body, x, 4).view(torch.bfloat16).view(-1, 2, 4)
    assert torch.equal(terms.double().sum(-1), x.double())


def test_the_band_agrees_with_brute_force():
    body = """AttentionParams call{};
              call.diagonal = in[2], call.bottom_right = in[3], call.window_left = in[4], call.window_right = in[5];
              const Band band = Band::of(call, {0, {0, 0, in[0], in[0]}, {0, 0, in[1], in[1]}});
              const Range some{in[6], in[6] + in[7]};
              for (int i = 0; i < 16; ++i) {
                out[i] = band.keys_of(some).contains(i), out[16 + i] = band.keys_of_all(some).contains(i);
                out[32 + i] = band.queries_of(some).contains(i), out[48 + i] = band.queries_of_all(some).contains(i);
              }"""
    lengths, windows = (0, 1, 2, 5, 7), (-1, 0, 1, 3, 2**31 - 1)
    grid = (lengths, lengths, (-8, -2, 0, 1, 8), (0, 1), windows, windows, range(8), (1, 2, 4))
    cases = torch.tensor(list(itertools.product(*grid)))
    keys_of, keys_of_all, queries_of, queries_of_all = map_rows(body, cases.int(), 64).bool().split(16, 1)

    sq, sk, diagonal, bottom_right, left, right, first, count = cases.T[:, :, None, None]
    query, key = torch.arange(16)[:, None], torch.arange(16)
    centre = query + diagonal + bottom_right * (sk - sq)
    visible = (
        (query < sq) & (key < sk) & ((left < 0) | (key >= centre - left)) & ((right < 0) | (key <= centre + right))
    )
    our_queries, our_keys = ((first <= i) & (i < first + count) for i in (query, key))

    assert torch.equal(keys_of, (visible & our_queries).any(1))
    assert torch.equal(queries_of, (visible & our_keys).any(2))
    assert torch.equal(queries_of_all, (visible | ~our_keys).all(2))
    # The results of dead queries are thrown away, so only the live ones decide whether a tile is on an edge.
    live = our_queries & (query < sq)
    some_live = live.flatten(1).any(1)
    assert torch.equal(keys_of_all[some_live], (visible | ~live).all(1)[some_live])


@pytest.mark.parametrize("lengths", [None, [70, 0, 200, 1, 64]], ids=["dense", "varlen"])
@pytest.mark.parametrize(("sweep", "last"), [(1, 2**30), (1, 1), (2, 2**30), (2, 8), (7, 2**30), (2**30, 2**30)])
def test_a_heads_items_end_with_its_sweep(lengths, sweep, last):
    """One kernel follows another by this. Every lane finds the same item, as in a kernel."""
    batch, heads, tile, tokens = 5, 3, 64, 340 if lengths else 130
    offsets = ", ".join(map(str, itertools.accumulate(lengths or [], initial=2)))
    body = f"""
      const int offsets[] = {{{offsets}}};
      const Sequences side{{{"offsets" if lengths else "nullptr"}, nullptr, {tokens}}};
      const Sweeps sweeps{{{sweep}, {last}}};
      const Item item = find_item<1>(side, {batch}, {heads}, sweeps, {tile}, in[0]);
      out[0] = item.sequence * {heads} + item.head;
      out[1] = end_of_sweep(side, {batch}, {{nullptr, 0, 0, {heads}, {tile}, sweeps}}, item.sequence, item.head);
    """
    items = torch.arange(heads * (tokens // tile + batch + 2 if lengths else batch * 3), dtype=torch.int32)
    owners, ends = map_rows(body, items.repeat_interleave(64), 2)[::64].T
    sequences, dealt = (owners // heads, owners % heads) if lengths else (0, owners)
    sweeps = sequences * heads + dealt.clamp(max=last) // sweep
    assert ends.tolist() == [int(items[sweeps == each].max()) + 1 for each in sweeps]
