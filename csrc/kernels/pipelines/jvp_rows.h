// What a wave does to its queries between the products of a JVP. A pipeline adds only the timing. With d for a tangent:
//
//   S = Q K', dS = dQ K' + Q dK'     O = P V, dO = (P dS) V + P dV - dlse O     dlse = sum(P dS)
#pragma once

#include "pipelines/forward_rows.h"

namespace flash_ck {

// P dS is rounded as P is, and fp16 has no range to spare for a lazy reference.
template <class Config, class Scores>
using RowsUnderJvp = ForwardRows<Config, Scores, typename Config::Element, kSame<typename Config::Element, f16>>;

template <class Config, class Scores>
class JvpRows : public RowsUnderJvp<Config, Scores> {
  using Base = RowsUnderJvp<Config, Scores>;
  using Base::dropout_, Base::params_, Base::place_, Base::softmax_, Base::work_;
  using Bias = PairwiseFragment<typename Config::Bias, typename Base::Place, Config::kAlignedBias>;

 public:
  // Without it, dS is 0, and is neither made nor multiplied.
  static constexpr bool kScoreTangent = Config::kQueryTangent || Config::kKeyTangent || Config::kBiasTangent;

  using Base::Base;

  DEVICE void begin(int step) {
    Base::begin(step);
    if constexpr (Config::kBiasTangent) bias_tangent_.load(params_, params_.dbias, work_.sequence, place_);
  }

  // Turns the tile's products and their tangents into P and P dS, and brings the sums of earlier tiles up to date.
  template <class Weights, class Sums>
  DEVICE void weigh(Scores& scores, Scores& tangents, Weights& weights, Weights& weighted, Sums& out, Sums& dout) {
    this->make_logits(scores, [&](const auto& logit, int r, int c) {
      float tangent = 0;
      if constexpr (Config::kQueryTangent || Config::kKeyTangent)
        tangent = tangents(r, c) * (params_.scale * logit.cap_slope);
      if constexpr (Config::kBiasTangent) tangent += bias_tangent_.value(r, c);
      tangents.set(r, c, tangent * logit.mod_slope);
    });
    this->hide_unseen(scores);
    softmax_.raise_maximum(scores);
    softmax_.rescale(out);
    softmax_.rescale(dout);
    softmax_.exponentiate(scores);
    if constexpr (kScoreTangent) {
      UNROLL
      for (int r = 0; r < Scores::kLaneRows; ++r) dlse_[r] *= softmax_.correction(r);
      weighted.round([&](int r, int c) {
        const float x = scores(r, c) == 0 ? 0 : scores(r, c) * tangents(r, c);  // a hidden score's may be anything
        dlse_[r] += x;
        return dropout_.apply(x, r, c);
      });
    }
    weights.round([&](int r, int c) { return dropout_.apply(scores(r, c), r, c); });
  }

  // Writes all four results. The sums hold the columns from `first_column` on.
  template <class Sums>
  DEVICE void finish(Sums& out, Sums& dout, int first_column = 0) {
    const auto normalisers = Base::finish();
    const float gain = Config::kDropout ? params_.keep_scale : 1;
    UNROLL
    for (int r = 0; r < Scores::kLaneRows; ++r) {
      const float sum = Scores::row_sum(dlse_[r]);
      dlse_[r] = this->is_live(r) ? sum * (normalisers.of[r] / gain) : 0;
      if (this->has_token(r) && Scores::lane_column() == 0)
        this->template origin<float>(params_.dlse)[this->offset(params_.dlse, r)] = dlse_[r];
    }
    dout.update([&](float x, int r, int c) { return fused(-dlse_[r], out(r, c), x); });
    this->normalise(out, normalisers);
    this->store(out, first_column);
    this->normalise(dout, normalisers);
    this->store(params_.dout, dout, first_column);
  }

 private:
  If<Config::kBiasTangent, Bias> bias_tangent_;
  float dlse_[Scores::kLaneRows] = {};
};

}  // namespace flash_ck
