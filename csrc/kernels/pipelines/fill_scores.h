// Fills a tensor that is shaped like the scores, with zeros or by rounding fp32 sums: a bias's gradient needs both.
#pragma once

#include "attention/sequence.h"
#include "tile/convert.h"
#include "tile/wave.h"

namespace flash_ck {

// A wave takes part of one row.
template <class Config>
struct FillScores {
  using Params = FillScoresParams;
  using Shared = None;
  using Output = typename Config::Output;
  static constexpr int kThreads = kHelperThreads, kOccupancy = 1;

  static DEVICE void run(const Params& params, Shared&) {
    const u64 wave = u64(block_index()) * (kThreads / kWaveSize) + wave_index();
    const u32 parts = ceil_div(params.keys, kFilledColumns * kWaveSize);
    const u64 row = wave / parts, plane = row / params.queries;
    if (plane >= u64(params.batch) * params.heads) return;
    const int batch = u32(plane) / params.heads, head = u32(plane) % params.heads, query = row - plane * params.queries;
    const int first = (wave - row * parts) * kFilledColumns * kWaveSize + lane_index();

    float values[kFilledColumns];
    UNROLL
    for (int i = 0; i < kFilledColumns; ++i) {
      const i64 key = min(first + i * kWaveSize, params.keys - 1);
      values[i] = params.sums.data ? locate<const float>(params.sums, batch, head, query)[key * params.sums.column] : 0;
    }
    Output* const out = locate<Output>(params.out, batch, head, query);
    UNROLL
    for (int i = 0; i < kFilledColumns; ++i) {
      if (const int key = first + i * kWaveSize; key < params.keys)
        out[key * params.out.column] = from_float<Output>(values[i]);
    }
  }
};

}  // namespace flash_ck
