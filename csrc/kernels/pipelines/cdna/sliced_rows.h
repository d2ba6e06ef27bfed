// The backward pass's vector work in slices, each small enough to go between two matrix instructions. What only some
// tiles need is done to the logits beforehand, as in the forward pass, so that the slices have no branch.
#pragma once

#include "pipelines/backward_rows.h"
#include "tile/operands.h"

namespace flash_ck {

template <class Config, class Scores>
class SlicedRows : public BackwardRows<Config, Scores> {
  using Base = BackwardRows<Config, Scores>;
  using Base::across, Base::dropout_, Base::params_, Base::place_, Base::score_, Base::work_;
  using T = typename Config::Element;
  using Stats = Statistics<Config>;
  static constexpr int kRows = Scores::kLaneRows, kColumns = Scores::kLaneColumns;

 public:
  using Rounded = Operands<Mma<T, Config::kBlockSize>, Scores::kRows, Scores::kColumns>;
  // Two neighbours of a row make a word of an operand. Each has a slice that makes it, and one that rounds it.
  static constexpr int kPairs = kRows * kColumns / 2, kSlices = 4 * kPairs;

  DEVICE SlicedRows(const AttentionParams& params, const BackwardWork<Config>& work, int first_row)
      : Base(params, work, work.steps, first_row),
        interior_starts_(max(this->interior_.size() - Config::kQueries + 1, 0)) {}

  DEVICE void preload(const Stats& stats) {
    Base::preload(stats);
    read_run(stats, 0);
  }

  DEVICE void to_logits(Scores& scores, const Stats& stats) {
    score_.scale_if_unusual(scores);
    scores.update([&](float product, int r, int c) {
      const auto logit = score_.logit(product, place_, r, c);
      slopes_[r][c] = logit.mod_slope * (Base::kLateCapSlope ? 1 : logit.cap_slope);
      this->keep_logit(r, c, logit);
      return score_.allows(place_, r, c) ? logit.value : -kInfinity;
    });
    if constexpr (Config::kListed) {
      if (this->bits_.hides_any()) this->bits_.hide(scores);
    }
    const bool edge = !Config::kListed && u32(place_.first_query - this->interior_.begin) >= interior_starts_;
    if (rarely(wave_any(edge | (this->bases_[0] != 0)))) hide_and_subtract_bases(scores, stats);
  }

  DEVICE void weigh(const Scores& logits, const Stats& stats, Rounded& weights, int slice) {
    read_ahead(stats, slice);
    take(weights, slice, [&](int r, int c) {
      const float p = fast_exp2(fused(logits(r, c), score_.unit() * kLog2e, statistics_[c]));
      // A user's function may have no finite slope where it has no weight.
      sloped_[r][c] = Config::Mods::kScore && p == 0 ? 0 : p * slopes_[r][c];
      this->keep_weight(r, c, p);
      return dropout_.apply(p, r, c);
    });
  }

  DEVICE void differentiate(Scores& dp, const Stats& stats, Rounded& ds, int slice) {
    read_ahead(stats, kSlices + slice);
    const float gain = Config::kDropout ? params_.keep_scale : 1;
    take(ds, slice, [&](int r, int c) {
      const float less_delta = fused(dropout_.apply(dp(r, c), r, c), gain, -statistics_[kColumns + c]);
      const float x = sloped_[r][c] * less_delta;
      this->keep_gradient(r, c, less_delta);
      if constexpr (kPresent<typename Config::BiasGradient>) dp.set(r, c, x);
      if constexpr (Base::kLateCapSlope) return x * this->cap_slopes_(r, c);
      return x;
    });
  }

  // Follows the last slice of `differentiate`, with the same `dp`.
  DEVICE void finish(const Scores& dp) const { this->add_to_other_gradients(dp); }

 private:
  DEVICE void read_run(const Stats& stats, int run) {
    UNROLL
    for (int i = run * Scores::kRun; i < (run + 1) * Scores::kRun; ++i)
      statistics_[i] = across(i < kColumns ? stats.shift : stats.delta, i % kColumns);
  }
  // A slice cannot wait for LDS, so each run of statistics is read halfway through the run before.
  DEVICE void read_ahead(const Stats& stats, int slice) {
    constexpr int kRunSlices = kSlices * Scores::kRun / kColumns;
    if (slice % kRunSlices == kRunSlices / 2 && slice + kRunSlices < 2 * kSlices)
      read_run(stats, slice / kRunSlices + 1);
  }

  template <class Value>
  DEVICE void take(Rounded& rounded, int slice, Value value) {
    const int pair = slice / 4, r = pair % kRows, c = pair / kRows * 2, i = slice % 4;
    if (i < 2) {
      pin(pair_[i] = value(r, c + i));
    } else if (i == 2) {
      if constexpr (kRoundsInSoftware<T>) pin(rounded_to_high_half(pair_[0]));
    } else {
      rounded.set_pair(r, c, pack_operand_word<T>(0, [&](int j) { return pair_[j]; }));
      pin(rounded.pair(r, c));
    }
  }

  DEVICE void hide_and_subtract_bases(Scores& logits, const Stats& stats) {
    const float unit = score_.unit(), per_unit = fast_reciprocal(unit);
    place_.first_key = opaque(place_.first_key);  // or each row's range is kept in registers for these few tiles
    logits.update([&](float logit, int r, int c) {
      const bool shown = this->shows(place_.in(work_.band, r), r, c);
      const float base = across(stats.base, c);
      if (!shown) return -kInfinity;
      return base == 0 ? logit : (fused(logit, unit, 0) - base) * per_unit;
    });
  }

  u32 interior_starts_;
  float statistics_[2 * kColumns];                           // the lane's shifts, and then its deltas
  float slopes_[kRows][kColumns], sloped_[kRows][kColumns];  // of the logit, and that times P
  float pair_[2];
};

}  // namespace flash_ck
