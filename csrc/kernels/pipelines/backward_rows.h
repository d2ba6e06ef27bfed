// What a wave does to its keys between the products of the backward pass. A pipeline adds only the timing.
//
//   S = K Q', dP = V dO'     P = exp(S - lse), dS = P (dP - delta)     dV += P dO, dK += dS Q, dQ += dS' K
#pragma once

#include "attention/backward_work.h"
#include "attention/captured_gradients.h"
#include "attention/dropout.h"
#include "attention/score.h"
#include "pipelines/workspace.h"

namespace flash_ck {

// With kMayAdd, splits that have one place for their dk and dv add to it. With kShort, much of a tile is padding.
template <class Config, class Scores, bool kMayAdd = false, bool kShort = false>
class BackwardRows {
  using Work = BackwardWork<Config>;
  using Place = KeysDown<Scores>;
  using TilePlace = KeysDown<Fragment<Scores::Lanes::kSize, Scores::kRows, Config::kQueries>>;
  using Stats = Statistics<Config>;
  using Mods = typename Config::Mods;
  using Output = typename Config::Output;
  using BiasGradient = typename Config::BiasGradient;

 public:
  // Whether `weigh` leaves in the scores something other than the P that `round` could take at any time.
  static constexpr bool kHasSlope = Config::kSoftcap || Mods::kScore;
  // Whether the products bring the statistics with them: S less lse / scale, unless the tile is careful; dP less delta.
  static constexpr bool kFoldsLse = Config::kFoldsStatistics && !kHasSlope;
  static constexpr bool kFoldsDelta = Config::kFoldsStatistics && !Config::kDropout;

  // The scores may be a slice of the tile's, from `first_column` on.
  DEVICE BackwardRows(const AttentionParams& params, const Work& work, const HeadWalks<Config>& steps, int first_row,
                      int first_column = 0)
      : params_(params),
        work_(work),
        steps_(steps),
        first_row_(first_row),
        first_column_(Scores::kColumns < Config::kQueries ? first_column : 0),
        place_{0, 0, work.first_key + first_row},
        score_(params, work.sequence, work.band.diagonal, params.scale),
        dropout_(params),
        interior_(work.band.queries_of_all({place_.first_key, place_.first_key + Scores::kRows})) {}

  // Reads what `is_careful` needs of a tile's statistics. It may follow the last tile's `weigh` at once.
  DEVICE void preload(const Stats& stats) {
    UNROLL
    for (int i = 0; i * kWaveSize < Config::kQueries; ++i)
      bases_[i] = stats.base[min(i * kWaveSize + lane_index(), Config::kQueries - 1)];
  }

  // Starts the load of a step's bits, if the walk has any. It too may follow the last tile's `weigh` at once.
  DEVICE void fetch_bits(typename Work::Step step) {
    if constexpr (Config::kListed) {
      const TilePlace place{step.first_query(), step.head, place_.first_key};
      bits_.fetch(params_, work_, place, steps_.walk_of(params_.lists, step.head).row, step.slot, first_row_);
      if constexpr (!kSame<Place, TilePlace>) bits_.skip_columns(first_column_);
    }
  }

  // As may this, in place of `begin`'s.
  DEVICE void fetch_bias(typename Work::Step step) {
    score_.fetch_bias({step.first_query() + first_column_, step.head, place_.first_key});
  }

  // Whether a tile is on the band's edge, or has statistics that the quick form would round too coarsely.
  DEVICE bool is_careful(typename Work::Step step) const {
    bool large = kFoldsLse && is_unusual(params_.scale);
    UNROLL
    for (const float base : bases_) large |= base != 0;
    const Range queries{step.first_query(), step.first_query() + Config::kQueries};
    return wave_any(large) | (!Config::kListed && !interior_.contains(queries));
  }

  // Starts on a tile of queries. None of this needs the scores, so it can overlap their product.
  DEVICE void begin(typename Work::Step step, bool with_bias = true) {
    place_.first_query = step.first_query() + first_column_;
    place_.first_head = step.head;
    score_.enter_heads(place_);
    if (with_bias) fetch_bias(step);
    score_.fetch_mask(place_);
    dropout_.seed(params_, work_.sequence.batch, step.head);
    dropout_.draw(place_);
  }

  // Turns the tile's products into P times the slope of the logit. If there is one, P itself goes to `weights`.
  template <class Weights>
  DEVICE void weigh(Scores& scores, const Stats& stats, Weights& weights, bool careful) {
    score_.scale_if_unusual(scores);
    if (rarely(careful)) return weigh<true, true>(scores, stats, weights);
    if constexpr (Config::kListed) {
      if (bits_.hides_any()) return weigh<false, true>(scores, stats, weights);
    }
    weigh<false, false>(scores, stats, weights);
  }

  // P as dV's operand. Comes between `weigh` and `differentiate`.
  template <class Weights>
  DEVICE void round(const Scores& scores, Weights& weights) const {
    if constexpr (!kHasSlope) weights.round([&](int r, int c) { return dropout_.apply(scores(r, c), r, c); });
  }

  // Takes P back from dV's operand, where that is all of it, so that the scores need not have been kept.
  template <class Weights>
  DEVICE void recall(Scores& scores, const Weights& weights) const {
    if constexpr (!kHasSlope && !Config::kDropout) scores.update([&](float, int r, int c) { return weights(r, c); });
  }

  // Turns dP into dS. Of the waves that hold the same scores, one is to pass `owns_scores`.
  DEVICE void differentiate(Scores& dp, const Scores& scores, const Stats& stats, bool owns_scores = true) {
    const float gain = Config::kDropout ? params_.keep_scale : 1;
    dp.update([&](float x, int r, int c) {
      if constexpr (!kFoldsDelta) x = fused(dropout_.apply(x, r, c), gain, -across(stats.delta, c));
      keep_gradient(r, c, x);
      return scores(r, c) * x;
    });
    if (owns_scores) add_to_other_gradients(dp);
    if constexpr (kLateCapSlope) dp.update([&](float x, int r, int c) { return x * cap_slopes_(r, c); });
  }

  // The gradients that the sums stand for.
  template <class Sums>
  DEVICE Sums final_dk(const Sums& sums) const {
    return scaled(sums, params_.scale);
  }
  template <class Sums>
  DEVICE Sums final_dv(const Sums& sums) const {
    return scaled(sums, Config::kDropout ? params_.keep_scale : 1);
  }

  // `sums` holds the columns from `first_column` on.
  template <class Sums>
  DEVICE void store_dk(const Sums& sums, int first_column = 0) const {
    store(final_dk(sums), params_.dk, first_column, Config::kHeadDim);
  }
  template <class Sums>
  DEVICE void store_dv(const Sums& sums, int first_column = 0) const {
    store(final_dv(sums), params_.dv, first_column, Config::kValueDim);
  }

 protected:
  // The bias is added after the softcap, so its gradient is taken before the softcap's slope goes in.
  static constexpr bool kLateCapSlope = Config::kSoftcap && kPresent<BiasGradient>;

  // The statistic of the lane's c-th query.
  DEVICE float across(const float* values, int c) const {
    using Run = Vector<float, min(Scores::kRun, 4)>;
    constexpr int kWidth = sizeof(Run) / sizeof(float);
    return (*reinterpret_cast<const Run*>(values + first_column_ + Scores::lane_column() +
                                          Scores::column_offset(c - c % kWidth)))[c % kWidth];
  }

  DEVICE bool shows(Range in_band, int r, int c) const {
    if constexpr (Config::kListed) return bits_.shows(r, c);
    return in_band.contains(Scores::column_offset(c));
  }

  // The careful form repeats the forward pass's rounding of the logit before it subtracts the base.
  template <bool kCareful, bool kHides, class Weights>
  DEVICE void weigh(Scores& scores, const Stats& stats, Weights& weights) {
    const float unit = score_.unit();
    Range in_band[Scores::kLaneRows];  // once for each row, which the compiler does not see to by itself
    UNROLL
    for (int r = 0; r < Scores::kLaneRows; ++r) in_band[r] = place_.in(work_.band, r);
    auto weight = [&](int r, int c) {
      const auto logit = score_.logit(scores(r, c), place_, r, c);
      const float shift = kFoldsLse && !kCareful ? 0 : across(stats.shift, c);
      float p = fast_exp2(kCareful    ? fused(fused(logit.value, unit, 0) - across(stats.base, c), kLog2e, shift)
                          : kFoldsLse ? logit.value * (unit * kLog2e)
                                      : fused(logit.value, unit * kLog2e, shift));
      p = (score_.allows(place_, r, c) & (!kHides || shows(in_band[r], r, c))) ? p : 0;
      // A user's function may have no finite slope where it has no weight.
      const float sloped = Mods::kScore && p == 0 ? 0 : p * logit.mod_slope * (kLateCapSlope ? 1 : logit.cap_slope);
      scores.set(r, c, sloped);
      keep_logit(r, c, logit);
      keep_weight(r, c, p);
      return p;
    };
    if constexpr (kHasSlope)
      weights.round([&](int r, int c) { return dropout_.apply(weight(r, c), r, c); });
    else
      Scores::for_each(weight);
  }

  // What only the gradients of the bias and of the captured tensors need.
  DEVICE void keep_logit(int r, int c, typename Score<Config, Place>::Logit logit) {
    if constexpr (kLateCapSlope) cap_slopes_.set(r, c, logit.cap_slope);
    if constexpr (Mods::kReads > 0) unmodified_.set(r, c, logit.unmodified);
  }
  DEVICE void keep_weight(int r, int c, float p) {
    if constexpr (Mods::kReads > 0) modified_gradients_.set(r, c, p);
  }
  DEVICE void keep_gradient(int r, int c, float dp_less_delta) {
    if constexpr (Mods::kReads > 0) modified_gradients_.set(r, c, modified_gradients_(r, c) * dp_less_delta);
  }

  DEVICE void add_to_other_gradients(const Scores& ds) const {
    if constexpr (Config::kSumsBiasGradient && Config::kBlockedBias) {
      const u32 copy = work_.sequence.batch & params_.dbias_copy_mask;
      float* const corner = first_block<float>(params_.dbias, work_.sequence, place_) + copy * params_.dbias.split;
      const BlockedSums<Scores::Lanes::kSize, Scores::kColumns> sums{corner, int(params_.dbias.token)};
      sums.template add</*kSkipsZeros=*/kShort>(ds, 0, 0);
    } else if constexpr (kPresent<BiasGradient>) {
      add_to_bias_gradient(ds);
    }
    if constexpr (Mods::kReads > 0)
      add_captured_gradients<Mods>(params_.captured, work_.sequence.batch, place_, unmodified_, modified_gradients_);
  }

  DEVICE void add_to_bias_gradient(const Scores& ds) const {
    UNROLL
    for (int r = 0; r < Scores::kLaneRows; ++r) {
      const PairwiseRow<BiasGradient, Place> row(params_, params_.dbias, work_.sequence, place_, r);
      UNROLL
      for (int c = 0; c < Scores::kLaneColumns; ++c) {
        if (!row.has(c)) continue;
        if constexpr (Config::kSumsBiasGradient)
          atomic_add(row.at(c), ds(r, c));
        else
          *row.at(c) = from_float<BiasGradient>(ds(r, c));
      }
    }
  }

  // In a copy: if fp32 is stored from the sums' own registers, ptxas spills some of them throughout the loop.
  template <class Sums>
  DEVICE Sums scaled(const Sums& sums, float gain) const {
    const int live = work_.sequence.keys.length;
    Sums copy;
    Sums::for_each([&](int r, int c) { copy.set(r, c, sums(r, c) * gain); });
    if (kSame<Output, float> || place_.first_key + Scores::kRows > live)
      copy.update([&](float x, int r, int) { return place_.key(r) < live ? x : 0; });
    return copy;
  }

  template <class Sums>
  DEVICE void store(const Sums& gradient, const View& view, int first_column, int columns) const {
    const Span& span = work_.sequence.keys;
    // If ptxas sees that half of a block of sums is never stored, it serialises the products that make them.
    if (kSame<Output, float> && columns % 16 != 0) columns = wave_uniform(columns);
    Output* const first = span.token<Output>(view, work_.kv_head) + u32(work_.split) * view.split + first_column;
    auto row = [&](int r) { return place_.key(r) < span.capacity ? first + u32(place_.key(r)) * view.token : nullptr; };
    store_rows<Output, kMayAdd>(gradient, columns - first_column, row,
                                kMayAdd && params_.splits > 1 && view.split == 0);
  }

  const AttentionParams& params_;
  const Work& work_;
  const HeadWalks<Config>& steps_;
  int first_row_, first_column_;
  Place place_;
  Score<Config, Place> score_;
  Dropout<Place, Config::kDropout> dropout_;
  If<Config::kListed, MaskBits<Config, TilePlace>> bits_;
  Range interior_;  // the queries that need no masking
  float bases_[ceil_div(Config::kQueries, kWaveSize)];
  If<kLateCapSlope, Scores> cap_slopes_;
  If<(Mods::kReads > 0), Scores> unmodified_, modified_gradients_;
};

}  // namespace flash_ck
