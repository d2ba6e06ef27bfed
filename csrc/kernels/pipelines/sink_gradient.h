// A sink is a logit with no value, so its gradient is -sum(weight x delta) over its head's queries.
#pragma once

#include "attention/sequence.h"
#include "attention/softmax.h"

namespace flash_ck {

// A block takes a head, and adds in a fixed order.
template <class Config>
struct SinkGradient {
  using Params = SinkGradientParams;
  using Sink = typename Config::Sink;
  static constexpr int kThreads = kHelperThreads, kOccupancy = 1, kWaves = kThreads / kWaveSize;
  static constexpr int kInFlight = 8;  // each load goes all the way to memory
  struct Shared {
    float sums[kWaves];
  };

  static DEVICE void run(const Params& params, Shared& shared) {
    const int head = block_index();
    const float sink = to_float(*locate<const Sink>(params.sink, 0, head, 0));
    float sum = 0;
    NO_UNROLL
    for (u32 entry = 0, query = thread_index(); entry < params.batch && params.queries > 0;) {
      UNROLL
      for (int i = 0; i < kInFlight; ++i, query += kThreads) {
        entry += query / params.queries;
        query %= params.queries;
        const int read = min<u32>(entry, params.batch - 1);
        const float* lse = locate<const float>(params.lse, read, head, query);
        const float weight = Lse{sink, -*beside(lse, params.lse, params.lse_remainder)}.over(*lse);
        const float delta = *locate<const float>(params.delta, read, head, query);
        sum -= (entry < params.batch) & (magnitude(*lse) != kInfinity) ? weight * delta : 0;
      }
    }
    sum = sum_lanes<kWaveSize>(sum);
    if (lane_index() == 0) shared.sums[thread_index() / kWaveSize] = sum;
    block_sync();
    if (thread_index() != 0) return;
    for (int wave = 1; wave < kWaves; ++wave) sum += shared.sums[wave];
    *locate<Sink>(params.dsink, 0, head, 0) = from_float<Sink>(sum);
  }
};

}  // namespace flash_ck
