// From q.k to a logit: scale, softcap, ALiBi, bias and the user's function, in that order; and the masks beside the
// band.
#pragma once

#include "attention/band.h"
#include "attention/mod_math.h"
#include "attention/pairwise.h"

namespace flash_ck {

// A score's value, and its derivative with respect to the score that it was made from.
struct Dual {
  float value, slope;
};

// A user's functions take this form, with kScore or kMask set for those that exist.
struct NoMods {
  static constexpr bool kScore = false, kMask = false;
  static DEVICE Dual score(float score, int batch, int head, int query, int key, const Captured* captured);
  static DEVICE bool visible(int batch, int head, int query, int key, const Captured* captured);
};

// The maximum of the products is that of the logits only under a positive scale, and one that can be divided by.
DEVICE bool is_unusual(float scale) { return !(scale > 0x1p-40f); }

// A multiplication for each score is dear, so the scale is left to the exponential's own: a logit is `value * unit()`.
template <class Config, class Place>
class Score {
  using Scores = typename Place::Scores;
  using Mods = typename Config::Mods;
  using Bias = typename Config::Bias;
  using Mask = typename Config::Mask;
  // A bias may be as large as a float can be, so it is never divided by the scale.
  static constexpr bool kNaturalUnits = kPresent<Bias> || Mods::kScore;

 public:
  static constexpr bool kMasks = kPresent<Mask> || Mods::kMask;

  struct Logit {
    float value;
    float cap_slope, mod_slope;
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

  // Starts the loads that the tile will need.
  DEVICE void fetch(const Place& place) {
    if constexpr (kPresent<Bias>) bias_.load(params_, params_.bias, sequence_, place);
    if constexpr (kPresent<Mask>) mask_.load(params_, params_.mask, sequence_, place);
  }

  DEVICE bool scales_first() const { return scales_first_; }

  // Comes before `logit`.
  DEVICE void scale_if_unusual(Scores& products) const {
    if (rarely(scales_first_)) products.scale(scale_);
  }

  DEVICE Logit logit(float product, const Place& place, int r, int c) const {
    Logit x{product, 1, 1};
    if constexpr (Config::kSoftcap) {
      x.value = fast_tanh(product * scale_);
      x.cap_slope = fused(-x.value, x.value, 1);
    }
    if constexpr (kPresent<Bias>)
      x.value = fused(x.value, factor_, bias_.value(r, c));
    else if constexpr (kNaturalUnits)
      x.value *= factor_;
    if constexpr (Config::kAlibi) {
      const float first = place.query(r, 0) - place.key(r, 0) + diagonal_, offset = Scores::column_offset(c);
      x.value = fused(-slopes_[r], magnitude(Place::kKeysAcross ? first - offset : first + offset), x.value);
    }
    if constexpr (Mods::kScore) {
      const Dual modified =
          Mods::score(x.value, sequence_.batch, place.head(r), place.query(r, c), place.key(r, c), params_.captured);
      x.value = modified.value;
      x.mod_slope = modified.slope;
    }
    return x;
  }

  DEVICE bool allows(const Place& place, int r, int c) const {
    bool allowed = true;
    if constexpr (kPresent<Mask>) allowed = mask_.nonzero(r, c);
    if constexpr (Mods::kMask)
      allowed &= Mods::visible(sequence_.batch, place.head(r), place.query(r, c), place.key(r, c), params_.captured);
    return allowed;
  }

 private:
  const AttentionParams& params_;
  const Sequence& sequence_;
  int diagonal_;
  float scale_, factor_;
  bool scales_first_;
  float slopes_[Scores::kLaneRows];
  If<kPresent<Bias>, PairwiseFragment<Bias, Place, Config::kAlignedBias>> bias_;
  If<kPresent<Mask>, PairwiseFragment<Mask, Place, Config::kAlignedMask>> mask_;
};

}  // namespace flash_ck
