// The online softmax, as separate steps, since the fast pipelines put products between them.
#pragma once

#include "tile/fragment.h"

namespace flash_ck {

// Past this, the rounding of a logit or of an LSE would show in the weights. Then both passes round the logit alike,
// and subtract before they scale.
DEVICE bool is_large(float logit) { return magnitude(logit) > 0x1p8f; }

// The logarithm of a softmax's denominator, with what its rounding lost: in fp32, -1e9 + log(n) is -1e9.
struct Lse {
  float value = -kInfinity, remainder = 0;

  // base + log(2) x exponent
  static DEVICE Lse of(float base, float exponent) {
    const float value = fused(exponent, kLn2, base);
    return {value, fused(exponent, kLn2, base - value)};
  }

  // The denominator itself, over exp(base).
  DEVICE float over(float base) const { return fast_exp2(((value - base) + remainder) * kLog2e); }
};

// Each query's weights are taken relative to a reference score, which need only be near its maximum. The reference
// moves when a score beats it by kSlack, and so most tiles exchange nothing between lanes and rescale nothing.
// With kTight it follows closely, for weights that are to be multiplied by something large.
template <class Scores, class Weight, class Element, bool kTight = false>
class Softmax {
  static constexpr int kRows = Scores::kLaneRows;
  // In powers of two. fp8 spends its range on small weights: the largest stays under 240, where e4m3fnuz ends.
  // So does fp16 where it stands in for bf16.
  static constexpr float kSlack = sizeof(Weight) == 1 ? 0.75f : kTight ? 1 : 8;
  static constexpr float kHeadroom = sizeof(Weight) == 1 || (kSame<Weight, f16> && kSame<Element, bf16>) ? 7 : 0;

 public:
  struct Totals {
    Lse lse;
    float normaliser = 0;
  };

  // A logit is a score times `unit`, which is positive.
  DEVICE Softmax(float unit) : unit_(unit), factor_(unit * kLog2e) {
    UNROLL
    for (int r = 0; r < kRows; ++r) rows_[r] = {-kInfinity, -kInfinity, 0, 0, 1, -kInfinity};
  }

  DEVICE void raise_maximum(Scores& scores) {
    float largest[kRows];
    bool beaten = false;
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      // Two chains, to halve the latency.
      float even = scores(r, 0), odd = scores(r, 1);
      UNROLL
      for (int c = 2; c < Scores::kLaneColumns; c += 2) {
        even = max_number(even, scores(r, c));
        odd = max_number(odd, scores(r, c + 1));
      }
      largest[r] = max_number(even, odd);
      beaten |= largest[r] > rows_[r].limit;
      rows_[r].top = max_number(rows_[r].top, largest[r]);
    }
    moved_ = wave_any(beaten);
    if (rarely(moved_)) {
      bool large = false;
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        move_reference(rows_[r], Scores::row_max(largest[r]));
        large |= rows_[r].has_base();
      }
      if (rarely(wave_any(large))) subtract_bases(scores);
    }
  }

  DEVICE void exponentiate(Scores& scores) {
    scores.update([&](float score, int r, int) {
      const float weight = fast_exp2(fused(score, factor_, rows_[r].shift));
      rows_[r].sum += weight;
      return weight;
    });
  }

  // The optimistic way spares most tiles `raise_maximum`: weights whose sum is small have not beaten the reference. It
  // leaves the scores as they are, to start again from if one has. It gives the same weights, and needs `is_settled`.
  struct TileSums {
    float of[kRows];

    DEVICE bool may_have_beaten() const {
      bool large = false;
      UNROLL
      for (const float sum : of) large |= sum > 0.99f * (1 << int(kSlack + kHeadroom));
      return large;
    }
  };
  // `keep(weight)` is to call `weight(r, c)` once for each score.
  template <class Keep>
  DEVICE TileSums exponentiate(const Scores& scores, Keep keep) const {
    TileSums sums;
    UNROLL
    for (float& sum : sums.of) sum = -0.0f;  // to which an addition costs nothing
    keep([&](int r, int c) {
      const float weight = fast_exp2(fused(scores(r, c), factor_, rows_[r].shift));
      sums.of[r] += weight;
      return weight;
    });
    return sums;
  }
  DEVICE void add(const TileSums& sums) {
    UNROLL
    for (int r = 0; r < kRows; ++r) rows_[r].sum += sums.of[r];
  }
  // Whether all of the wave's rows have a reference, and none a base.
  DEVICE bool is_settled() const {
    bool plain = true;
    UNROLL
    for (const Row& row : rows_) plain &= row.base == 0;
    return !wave_any(!plain);
  }

  DEVICE float sum(int r) const { return rows_[r].sum; }
  DEVICE float max_logit(int r) const { return logit_of(Scores::row_max(rows_[r].top)); }

  DEVICE float correction(int r) const { return moved_ ? rows_[r].correction : 1; }

  // Brings the sums of earlier tiles to the present reference.
  template <class Sums>
  DEVICE void rescale(Sums& sums) const {
    if (rarely(moved_)) sums.update([&](float x, int r, int) { return x * rows_[r].correction; });
  }

  // `sink` is one more logit, with no value.
  template <bool kSink>
  DEVICE Totals finish(int r, float sink) const {
    const Row& row = rows_[r];
    const float sum = Scores::row_sum(row.sum);
    Totals totals;
    if (sum != 0) totals = {Lse::of(row.base, fast_log2(sum) - row.shift), fast_reciprocal(sum)};
    if (kSink && sink != -kInfinity) {
      const float top = max(totals.lse.value, sink), keys = totals.lse.over(top), both = keys + Lse{sink}.over(top);
      totals = {Lse::of(top, fast_log2(both)), totals.normaliser * keys * fast_reciprocal(both)};
    }
    return totals;
  }

 private:
  // A weight is exp2((logit - base) x log2(e) + shift), and takes one multiply-add where the base is 0.
  struct Row {
    float limit;  // of the scores that need no attention: with a base, there are none
    float base;   // the reference's logit if that is large, -inf before the first key, and otherwise 0
    float shift, sum, correction;
    float top;  // the lane's largest score, which costs nothing unless `max_logit` is asked for

    DEVICE bool has_base() const { return base != 0 && base != -kInfinity; }
  };

  DEVICE float logit_of(float score) const { return fused(score, unit_, 0); }

  // It has no branch, so that the rows' long chains of instructions run side by side.
  DEVICE void move_reference(Row& row, float largest) const {
    // A query's result does not depend on its neighbours'.
    const float logit = logit_of(largest);
    const bool moves = (row.base == 0 ? largest : logit - row.base) > (row.base == 0 ? row.limit : kSlack * kLn2);
    const bool large = is_large(logit);
    const float limit = fused(kSlack, fast_reciprocal(factor_), largest), base = large ? logit : 0;
    const float shift = large ? kHeadroom : fused(-largest, factor_, kHeadroom);
    row.correction = fast_exp2(moves ? fused(row.base - base, kLog2e, shift - row.shift) : 0);
    row.sum *= row.correction;
    row.limit = !moves ? row.limit : large ? -kInfinity : limit;
    row.base = moves ? base : row.base;
    row.shift = moves ? shift : row.shift;
  }

  DEVICE void subtract_bases(Scores& scores) const {
    const float per_unit = fast_reciprocal(unit_);
    scores.update([&](float score, int r, int) {
      return rows_[r].has_base() ? (logit_of(score) - rows_[r].base) * per_unit : score;
    });
  }

  float unit_, factor_;
  bool moved_;
  Row rows_[kRows];
};

}  // namespace flash_ck
