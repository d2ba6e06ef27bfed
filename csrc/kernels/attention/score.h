// From q.k to a logit: scale, softcap, ALiBi, bias and the user's function, in that order.
#pragma once

#include "attention/mask.h"

namespace flash_ck {

// The maximum of the products is that of the logits only under a positive scale, and one that can be divided by.
DEVICE bool is_unusual(float scale) { return !(scale > 0x1p-40f); }

// A multiplication for each score is dear, so the scale is left to the exponential's own: a logit is `value * unit()`.
template <class Config, class Place>
class Score {
  using Scores = typename Place::Scores;
  using Mods = typename Config::Mods;
  using Bias = typename Config::Bias;
  // A bias may be as large as a float can be, so it is never divided by the scale.
  static constexpr bool kNaturalUnits = kPresent<Bias> || Mods::kScore;

 public:
  // Whether it tests each score itself. A walk by a list brings their verdicts as bits.
  static constexpr bool kMasks = !Config::kListed && (kPresent<typename Config::Mask> || Mods::kMask);

  static constexpr bool kReadsPlaces = kNaturalUnits || Config::kAlibi;

  struct Logit {
    float value;
    float cap_slope, mod_slope;
    float unmodified;
  };

  DEVICE Score(const AttentionParams& params, const Sequence& sequence, int diagonal, float scale)
      : params_(params), sequence_(sequence), diagonal_(diagonal), scale_(scale) {
    scales_first_ = !Config::kSoftcap && !kNaturalUnits && is_unusual(scale);
    factor_ = Config::kSoftcap ? params.softcap : scales_first_ ? 1 : scale;
    if constexpr (Config::kSoftcap) scale_ /= params.softcap;
  }

  DEVICE float unit() const { return kNaturalUnits ? 1 : factor_; }

  DEVICE void enter_heads(const Place& place) {
    if constexpr (Config::kAlibi) {
      UNROLL
      for (int r = 0; r < Scores::kLaneRows; ++r)
        slopes_[r] =
            *locate<const float>(params_.alibi_slopes, sequence_.batch, place.head(r)) * fast_reciprocal(unit());
    }
  }

  // These start the loads that the tile will need.
  DEVICE void fetch_bias(const Place& place) {
    if constexpr (kPresent<Bias>) bias_.load(params_, params_.bias, sequence_, place);
  }
  DEVICE void fetch_mask(const Place& place) {
    if constexpr (kMasks) mask_.fetch(params_, sequence_, place);
  }

  DEVICE bool scales_first() const { return scales_first_; }

  // Comes before `logit`.
  DEVICE void scale_if_unusual(Scores& products) const {
    if (rarely(scales_first_)) products.scale(scale_);
  }

  DEVICE Logit logit(float product, const Place& place, int r, int c) const {
    Logit x{product, 1, 1};
    if constexpr (Config::kSoftcap) {
      x.value = kSame<typename Config::Element, float> ? precise_tanh(product * scale_) : fast_tanh(product * scale_);
      x.cap_slope = fused(-x.value, x.value, 1);
    }
    if constexpr (kPresent<Bias>)
      x.value = fused(x.value, factor_, bias_.value(r, c));
    else if constexpr (kNaturalUnits)
      x.value *= factor_;
    if constexpr (Config::kAlibi) {
      const float first = place.query(r, 0) - place.key(r, 0) + diagonal_, offset = Scores::column_offset(c);
      const float distance = Place::kIndexed      ? place.query(r, c) - place.key(r, c) + diagonal_
                             : Place::kKeysAcross ? first - offset
                                                  : first + offset;
      x.value = fused(-slopes_[r], magnitude(distance), x.value);
    }
    if constexpr (Mods::kScore) {
      const Dual modified =
          Mods::score(x.value, sequence_.batch, place.head(r), place.query(r, c), place.key(r, c), params_.captured);
      x.unmodified = x.value;
      x.value = modified.value;
      x.mod_slope = modified.slope;
    }
    return x;
  }

  DEVICE bool allows(const Place& place, int r, int c) const {
    if constexpr (kMasks) return mask_.allows(params_, sequence_, place, r, c);
    return true;
  }

 private:
  const AttentionParams& params_;
  const Sequence& sequence_;
  int diagonal_;
  float scale_, factor_;
  bool scales_first_;
  float slopes_[Scores::kLaneRows];
  If<kPresent<Bias>,
     If<Config::kBlockedBias, PairwiseBlocks<Bias, Place>, PairwiseFragment<Bias, Place, Config::kAlignedBias>>>
      bias_;
  If<kMasks, ElementMask<Config, Place>> mask_;
};

}  // namespace flash_ck
