// The gradients of the tensors that a user's score function reads.
#pragma once

#include "attention/mod_math.h"
#include "attention/place.h"

namespace flash_ck {

// Adds to fp32 memory. Terms that come in a row for one element are summed first, and so are the lanes' last ones
// where they agree: a temperature, or the far buckets of a table, take one atomic for a wave's whole tile.
class RunningSum {
 public:
  DEVICE void add(float* element, float term) {
    if (term == 0) return;
    if (element != element_) {
      if (element_) atomic_add(element_, sum_);
      element_ = element, sum_ = 0;
    }
    sum_ += term;
  }

  // All lanes of a wave call this together.
  DEVICE void finish() {
    const u64 own = u64(element_), any = reduce_lanes<kWaveSize>(own, [](u64 a, u64 b) { return max(a, b); });
    if (!wave_any(own != any && own != 0)) {
      sum_ = sum_lanes<kWaveSize>(sum_);
      element_ = lane_index() == 0 ? reinterpret_cast<float*>(any) : nullptr;
    }
    if (element_) atomic_add(element_, sum_);
  }

 private:
  float* element_ = nullptr;
  float sum_ = 0;
};

// `scores` are what the function was given, and `gradients` are those of what it gave.
template <class Mods, class Place, class Scores>
DEVICE void add_captured_gradients(const Captured* captured, int batch, const Place& place, const Scores& scores,
                                   const Scores& gradients) {
  // Along the diagonals, on each of which a table of distances has one element.
  constexpr int kRowStep = Scores::row_offset(1) / Scores::Lanes::kRowLanes;
  RunningSum sums[Mods::kReads];
  UNROLL
  for (int first = -kRowStep * (Scores::kLaneRows - 1); first < Scores::kLaneColumns; ++first) {
    UNROLL
    for (int r = 0; r < Scores::kLaneRows; ++r) {
      const int c = first + r * kRowStep;
      if (c < 0 || c >= Scores::kLaneColumns) continue;
      const auto reads = Mods::reads(scores(r, c), batch, place.head(r), place.query(r, c), place.key(r, c), captured);
      const float x = gradients(r, c);
      // The function may have no finite slope where it has no weight.
      UNROLL
      for (int i = 0; i < Mods::kReads; ++i) sums[i].add(reads.each[i].gradient, x == 0 ? 0 : x * reads.each[i].slope);
    }
  }
  UNROLL
  for (RunningSum& sum : sums) sum.finish();
}

}  // namespace flash_ck
