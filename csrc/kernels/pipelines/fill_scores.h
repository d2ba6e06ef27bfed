// The gradients of a bias and of a captured tensor are summed in fp32. These kernels start the sums, and end them.
#pragma once

#include "attention/sequence.h"
#include "tile/convert.h"
#include "tile/wave.h"

namespace flash_ck {

// A wave takes a run of one row. Any waves that are left go through the rows again, as further copies.
struct RowRun {
  u32 copy, batch, head, query, run;

  static DEVICE RowRun of_wave(const ScoreShape& shape) {
    const u64 wave = u64(block_index()) * (kHelperThreads / kWaveSize) + wave_index();
    const u32 runs = row_runs(shape.keys, kWaveSize);
    const u64 row = wave / runs, plane = row / shape.queries;
    const u32 entry = plane / shape.heads;
    return {entry / shape.batch, entry % shape.batch, u32(plane - u64(entry) * shape.heads),
            u32(row - plane * shape.queries), u32(wave - row * runs)};
  }

  template <class T>
  DEVICE T* row(const View& view) const {
    return locate<T>(view, batch, head, query);
  }
  DEVICE i64 key(int i) const { return (i64(run) * kFilledColumns + i) * kWaveSize + lane_index(); }

  // A key past the end loads the last one again, which is quicker than to branch round the load.
  template <class T>
  DEVICE void add(float (&sums)[kFilledColumns], const T* row, i64 stride, i64 keys) const {
    UNROLL
    for (int i = 0; i < kFilledColumns; ++i) sums[i] += to_float(row[min(key(i), keys - 1) * stride]);
  }
  template <class T>
  DEVICE void store(const float (&sums)[kFilledColumns], T* row, i64 stride, i64 keys) const {
    UNROLL
    for (int i = 0; i < kFilledColumns; ++i) {
      if (key(i) < keys) row[key(i) * stride] = from_float<T>(sums[i]);
    }
  }
};

template <class Config>
struct FillScores {
  using Params = FillScoresParams;
  using Shared = None;
  static constexpr int kThreads = kHelperThreads, kOccupancy = 1;

  static DEVICE void run(const Params& params, Shared&) {
    const RowRun own = RowRun::of_wave(params.shape);
    if (own.copy > 0) return;
    float sums[kFilledColumns];
    UNROLL
    for (float& sum : sums) sum = params.value;
    for (int copy = 0; copy < params.copies; ++copy)
      own.add(sums, own.row<const float>(params.sums) + copy * params.sums.split, params.sums.column,
              params.shape.keys);
    own.store(sums, own.row<typename Config::Output>(params.out), params.out.column, params.shape.keys);
  }
};

// Atomic additions have no order, so a deterministic pass stores a term for each score, and this sums them.
template <class Config>
struct SumScores {
  using Params = SumScoresParams;
  using Shared = None;
  static constexpr int kThreads = kHelperThreads, kOccupancy = 1;

  static DEVICE void run(const Params& params, Shared&) {
    const ScoreShape &shape = params.shape, &repeats = params.repeats;
    const RowRun own = RowRun::of_wave(shape);
    if (own.copy >= params.shares) return;
    float sums[kFilledColumns] = {};
    NO_UNROLL
    for (u64 term = own.copy; term < u64(rows_of(repeats)); term += params.shares) {
      const u32 plane = term / repeats.queries, query = term - u64(plane) * repeats.queries;
      const auto* row = locate<const typename Config::Element>(params.terms, own.batch + plane / repeats.heads,
                                                               own.head + plane % repeats.heads, own.query + query);
      own.add(sums, row, 1, shape.keys);
    }
    float* const row = own.row<float>(params.sums);
    if (repeats.keys == 1) return own.store(sums, row + own.copy * params.sums.split, 1, shape.keys);

    float sum = 0;
    UNROLL
    for (int i = 0; i < kFilledColumns; ++i) sum += own.key(i) < shape.keys ? sums[i] : 0;
    sum = sum_lanes<kWaveSize>(sum);
    if (lane_index() == 0) row[(i64(own.run) * params.shares + own.copy) * params.sums.split] = sum;
  }
};

}  // namespace flash_ck
