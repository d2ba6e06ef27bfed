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
};

// A lane's part of a run. Its elements are neighbours if all rows that it meets have whole, aligned cells there.
class RunSums {
 public:
  DEVICE RunSums(u32 run, i64 keys, float start)
      : first_(i64(run) * kRunKeys), live_(min<i64>(keys - first_, kRunKeys)) {
    UNROLL
    for (float& sum : sums_) sum = start;
  }

  // Comes before the first `add`, for each view.
  template <class T>
  DEVICE void will_meet(const View& view) {
    const u64 strides = view.batch | view.head | view.token | view.split;
    in_cells_ &= sizeof(T) <= 4 && view.column == 1 && (u64(view.data) | strides * sizeof(T)) % 16 == 0;
  }

  // A key past the end loads the last one again, which is quicker than to branch round the load.
  template <class T>
  DEVICE void add(const T* row, i64 stride) {
    if (!in_cells_) {
      UNROLL
      for (int i = 0; i < kFilledColumns; ++i) sums_[i] += to_float(row[(first_ + min(key(i), live_ - 1)) * stride]);
      return;
    }
    constexpr int kWidth = 16 / sizeof(T);
    UNROLL
    for (int first = 0; first < kFilledColumns; first += kWidth) {
      const int at = min(key(first), live_ - kNeighbours + first % kNeighbours);
      const Words<4> cell = *reinterpret_cast<const Words<4>*>(row + first_ + at);
      UNROLL
      for (int i = 0; i < kWidth; ++i) sums_[first + i] += element_of<T>(cell, i);
    }
  }

  template <class T>
  DEVICE void store(T* row, i64 stride) const {
    if (!in_cells_) {
      UNROLL
      for (int i = 0; i < kFilledColumns; ++i) {
        if (key(i) < live_) row[(first_ + key(i)) * stride] = from_float<T>(sums_[i]);
      }
    } else if constexpr (sizeof(T) <= 4) {
      UNROLL
      for (int first = 0; first < kFilledColumns; first += 16 / sizeof(T)) {
        auto word = [&](int i) { return pack_word<T>(i, [&](int c) { return sums_[first + c]; }); };
        if (key(first) < live_)
          *reinterpret_cast<Words<4>*>(row + first_ + key(first)) = Words<4>{word(0), word(1), word(2), word(3)};
      }
    }
  }

  // Of the whole run.
  DEVICE float total() const {
    float sum = 0;
    UNROLL
    for (int i = 0; i < kFilledColumns; ++i) sum += key(i) < live_ ? sums_[i] : 0;
    return sum_lanes<kWaveSize>(sum);
  }

 private:
  static constexpr int kRunKeys = kFilledColumns * kWaveSize;
  static constexpr int kNeighbours = 8;  // a cell of 16-bit elements

  DEVICE int key(int i) const {
    if (!in_cells_) return i * kWaveSize + lane_index();
    return (i / kNeighbours * kWaveSize + lane_index()) * kNeighbours + i % kNeighbours;
  }

  i64 first_;
  int live_;
  bool in_cells_ = live_ % kNeighbours == 0;
  float sums_[kFilledColumns];
};

template <class Config>
struct FillScores {
  using Params = FillScoresParams;
  using Output = typename Config::Output;
  using Shared = None;
  static constexpr int kThreads = kHelperThreads, kOccupancy = 1;

  static DEVICE void run(const Params& params, Shared&) {
    const RowRun own = RowRun::of_wave(params.shape);
    if (own.copy > 0) return;
    RunSums sums(own.run, params.shape.keys, params.value);
    sums.will_meet<Output>(params.out);
    if (params.copies > 0) sums.will_meet<float>(params.sums);
    for (int copy = 0; copy < params.copies; ++copy)
      sums.add(own.row<const float>(params.sums) + copy * params.sums.split, params.sums.column);
    sums.store(own.row<Output>(params.out), params.out.column);
  }
};

// Atomic additions have no order, so a deterministic pass stores a term for each score, and this sums them.
template <class Config>
struct SumScores {
  using Params = SumScoresParams;
  using Element = typename Config::Element;
  using Shared = None;
  static constexpr int kThreads = kHelperThreads, kOccupancy = 1;

  static DEVICE void run(const Params& params, Shared&) {
    const ScoreShape &shape = params.shape, &repeats = params.repeats;
    const RowRun own = RowRun::of_wave(shape);
    if (own.copy >= params.shares) return;
    RunSums sums(own.run, shape.keys, 0);
    sums.will_meet<Element>(params.terms);
    if (repeats.keys == 1) sums.will_meet<float>(params.sums);
    NO_UNROLL
    for (u64 term = own.copy; term < u64(rows_of(repeats)); term += params.shares) {
      const u32 plane = term / repeats.queries, query = term - u64(plane) * repeats.queries;
      const auto* row = locate<const Element>(params.terms, own.batch + plane / repeats.heads,
                                              own.head + plane % repeats.heads, own.query + query);
      sums.add(row, 1);
    }
    float* const row = own.row<float>(params.sums);
    if (repeats.keys == 1) return sums.store(row + own.copy * params.sums.split, 1);
    const float total = sums.total();
    if (lane_index() == 0) row[(i64(own.run) * params.shares + own.copy) * params.sums.split] = total;
  }
};

}  // namespace flash_ck
