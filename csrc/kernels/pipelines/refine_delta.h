// Adds to delta what sum(dout * out) lacks where an fp16 `out` is subnormal. That is so where a sink takes nearly all
// of the weight, and the sink's gradient is then made of nothing else.
#pragma once

#include "attention/sequence.h"
#include "tile/convert.h"
#include "tile/wave.h"

namespace flash_ck {

// A wave takes a row.
template <class Config>
struct RefineDelta {
  using Params = RefineDeltaParams;
  using Shared = None;
  static constexpr int kThreads = kHelperThreads, kOccupancy = 1;
  static constexpr float kSmallestNormal = 1.0f / kSubnormalGain;

  static DEVICE void run(const Params& params, Shared&) {
    const u64 row = u64(block_index()) * (kThreads / kWaveSize) + wave_index(), token = row / params.heads;
    const u32 head = row - token * params.heads, entry = token / params.queries,
              query = token - u64(entry) * params.queries;
    if (entry >= params.batch) return;
    float sum = 0;
    for (int column = lane_index(); column < params.columns; column += kWaveSize) {
      auto element = [&](const View& view) {
        return to_float(locate<const f16>(view, entry, head, query)[column * view.column]);
      };
      const float out = element(params.out);
      const float lost = magnitude(out) < kSmallestNormal ? element(params.magnified) * kSmallestNormal - out : 0;
      if (lost != 0) sum += lost * element(params.dout);  // a dead query's may hold anything
    }
    sum = sum_lanes<kWaveSize>(sum);
    if (lane_index() == 0 && sum != 0) *locate<float>(params.delta, entry, head, query) += sum;
  }
};

}  // namespace flash_ck
