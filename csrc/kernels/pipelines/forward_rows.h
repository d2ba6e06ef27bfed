// What a wave does to its queries between the products of the forward pass. A pipeline adds only the timing.
#pragma once

#include "attention/dropout.h"
#include "attention/forward_work.h"
#include "attention/score.h"
#include "attention/softmax.h"
#include "tile/store.h"

namespace flash_ck {

// The weights will be rounded to the type Weight.
template <class Config, class Scores, class Weight = typename Config::Element, bool kTight = false>
class ForwardRows {
 protected:
  using Work = ForwardWork<Config>;
  using Place = QueriesDown<Scores, Config::kPackedHeads, Config::kIndexed>;
  using Output = typename Config::Output;
  using Sink = typename Config::Sink;
  static_assert(Config::kPackedHeads == 1 || !Config::kDropout,
                "lanes trade random bytes between neighbouring queries");
  // A tile's time is its count of instructions. So where nothing comes between the two, an unusual scale shares the
  // test for an edge, and makes every tile one.
  static constexpr bool kScalesAtEdges = !Config::kAlibi && !Config::kIndexed && !Score<Config, Place>::kMasks;

 public:
  DEVICE ForwardRows(const AttentionParams& params, const Work& work, int first_row)
      : params_(params),
        work_(work),
        place_{work.first_query_for(first_row), work.head, first_row, 0, work.chosen},
        score_(params, work.sequence, work.band.diagonal,
               params.scale * descale(params.q_descale) * descale(params.k_descale)),
        softmax_(score_.unit()),
        dropout_(params),
        walker_(params.lists, work.walk),
        partial_steps_(find_partial_steps()) {
    const Range interior = work.band.keys_of_all(queries());
    interior_begin_ = interior.begin;
    interior_starts_ = kScalesAtEdges && score_.scales_first() ? 0 : max(interior.size() - Config::kKeys + 1, 0);
    score_.enter_heads(place_);
    dropout_.seed(params, work.sequence.batch, work.head);
  }

  DEVICE Range queries() const { return work_.queries_of_rows(place_.first_row, Scores::kRows); }

  // The lane's r-th row of q, or of a tensor that is shaped like it. A row that is not live gives some live one.
  DEVICE const typename Config::Element* query_row(const View& q, int r) const {
    return query_row_of(q, work_, place_.row(r));
  }
  static DEVICE const typename Config::Element* query_row_of(const View& q, const Work& work, u32 row) {
    const int query = min<int>(work.first_query + row / Config::kPackedHeads, work.band.queries - 1);
    return work.sequence.queries.template token<const typename Config::Element>(
        q, work.head + row % Config::kPackedHeads, query);
  }

  // Comes before a wave's first step: the launch that copies a bias into blocks may still be running.
  static DEVICE void wait_for_bias() {
    if constexpr (Config::kBlockedBias) pdl_wait();
  }

  // Starts on the walk's next step, with the loads of its bias and mask. It may follow the last tile's `weigh` at once,
  // and may take the last step twice.
  DEVICE void begin(int step, bool with_bias = true) {
    if constexpr (!Config::kListed)
      place_.first_key = step * Config::kKeys;
    else if constexpr (Score<Config, Place>::kReadsPlaces || Config::kDropout)
      place_.first_key = max(walker_.take(step).tile, 0) * Config::kKeys;
    if constexpr (Config::kIndexed) entries_.fetch(place_.chosen, place_.first_key);
    place_.first_query = opaque(place_.first_query);  // or each element of a bias keeps an address in registers
    if (with_bias) score_.fetch_bias(place_);
    score_.fetch_mask(place_);
  }

  // Starts the load of the step's bits, if it has any. That may need the registers that the scores will take.
  DEVICE void fetch_bits(int step) {
    if constexpr (Config::kListed) {
      fetched_step_ = step;
      partial_ = partial_steps_.has(step);
      if (!rarely(partial_)) return;
      const Visit visit = partial_steps_.take(step, work_.first_step);
      partial_ = visit.slot != Visit::kShown || (kScalesAtEdges && score_.scales_first());
      const Place place{work_.first_query, work_.head, place_.first_row, visit.tile * Config::kKeys};
      bits_.fetch(params_, work_, place, partial_steps_.row(), visit.slot, place_.first_row);
    }
  }

  // In the optimistic loop, a bias in blocks is loaded as soon as the last one has been added, in place of `begin`'s.
  static constexpr bool kEarlyBias = Config::kBlockedBias && !Config::kListed;
  DEVICE void fetch_next_bias(int step) {
    if constexpr (kEarlyBias)
      score_.fetch_bias({place_.first_query, place_.first_head, place_.first_row, max(step - 1, 0) * Config::kKeys});
  }

  // Makes the tile's random bytes, best while its product runs.
  DEVICE void draw() { dropout_.draw(place_); }

  // Turns the tile's products into weights.
  DEVICE void weigh(Scores& scores) {
    make_logits(scores);
    hide_unseen(scores);
    softmax_.raise_maximum(scores);
    softmax_.exponentiate(scores);
    scores.update([&](float weight, int r, int c) { return dropout_.apply(weight, r, c); });
  }

  // The same with `rescale` and the rounding, for a wave that has no product in flight. A step that needs no care hides
  // nothing and seeks no maximum, and takes only that one test. An item's first step goes the other way, to
  // `look_ahead`.
  template <class Weights, class Sums>
  DEVICE void weigh_optimistically(int step, Scores& scores, Weights& weights, Sums& sums) {
    auto raise_maximum = [&] {
      softmax_.raise_maximum(scores);
      softmax_.rescale(sums);
    };
    auto keep = [&](auto weight) { weights.round([&](int r, int c) { return dropout_.apply(weight(r, c), r, c); }); };
    const bool careful = step < carefree_from_;
    make_logits(scores);
    fetch_next_bias(step);
    if (rarely(careful)) {
      if constexpr (!Config::kListed) place_.first_key = step * Config::kKeys;
      if (!Config::kListed || step == fetched_step_) hide_unseen(scores);
      raise_maximum();
    }
    auto added = softmax_.exponentiate(scores, keep);
    if (rarely(wave_any(added.may_have_beaten() | careful))) {
      if (!careful) {
        raise_maximum();
        added = softmax_.exponentiate(scores, keep);
      }
      look_ahead(step);
    }
    softmax_.add(added);
  }

  // Finds how many of the steps after this one need no care. Under a mask, it fetches the bits of the next that does.
  DEVICE void look_ahead(int step) {
    int lowest;
    if constexpr (Config::kListed) {
      if (step == fetched_step_ && (fetched_step_ = partial_steps_.shown_from() - 1) >= partial_steps_.lowest())
        fetch_bits(fetched_step_);
      lowest = fetched_step_ + 1;
    } else {
      lowest = is_interior((step - 1) * Config::kKeys) ? ceil_div(interior_begin_, Config::kKeys) : step;
    }
    carefree_from_ = wave_uniform(softmax_.is_settled() ? lowest : step);
  }

  template <class Sums>
  DEVICE void rescale(Sums& sums) const {
    softmax_.rescale(sums);
  }

  // What `rescale` multiplies a row by.
  DEVICE float correction(int r) const { return softmax_.correction(r); }
  DEVICE float sum_of_weights(int r) const { return softmax_.sum(r); }

  // Writes the LSE, and gives the factor that turns each row of the sums into the output.
  struct Normalisers {
    float of[Scores::kLaneRows];
  };
  DEVICE Normalisers finish() const {
    const float gain = (Config::kDropout ? params_.keep_scale : 1) * descale(params_.v_descale);
    const Results results = work_.is_whole(params_)
                                ? params_.whole
                                : Results{params_.out, params_.lse, params_.lse_remainder, params_.max_logits};
    float* const first_lse = origin<float>(results.lse);
    // All of a row's lanes have its totals, so each writes those of another row.
    constexpr int kAtOnce = min(Scores::kLaneRows, Scores::Lanes::kRowLanes);
    const u32 own = u32(Scores::lane_column()) / Scores::kRun;
    Normalisers normalisers;
    UNROLL
    for (int first = 0; first < Scores::kLaneRows; first += kAtOnce) {
      Lse lse;
      float max_logit = 0;
      UNROLL
      for (int r = first; r < first + kAtOnce; ++r) {
        const auto totals = softmax_.template finish<kPresent<Sink>>(r, sink(r));
        const float largest = Config::kMaxLogits ? softmax_.max_logit(r) : 0;
        normalisers.of[r] = totals.normaliser * gain;
        if (r == first || r == first + own) lse = totals.lse, max_logit = largest;
      }
      const int r = first + own % kAtOnce;
      if (!(bool(results.lse.data) & has_token(r) & (own < kAtOnce))) continue;
      if (!is_live(r)) lse = {}, max_logit = -kInfinity;
      float* const stored = first_lse + offset(results.lse, r);
      *stored = lse.value;
      if (results.lse_remainder) *beside(stored, results.lse, results.lse_remainder) = lse.remainder;
      if (Config::kMaxLogits && results.max_logits) *beside(stored, results.lse, results.max_logits) = max_logit;
    }
    return normalisers;
  }

  template <class Sums>
  DEVICE void normalise(Sums& sums, const Normalisers& normalisers) const {
    sums.update([&](float x, int r, int) { return x * normalisers.of[r]; });
    if (rarely(!all_live())) sums.update([&](float x, int r, int) { return is_live(r) ? x : 0; });
  }

  // `output` holds the columns from `first_column` on.
  template <class Sums>
  DEVICE void store(const Sums& output, int first_column = 0) const {
    if constexpr (Work::kMayBeWhole) {
      if (work_.is_whole(params_)) return store<typename Config::WholeOutput>(params_.whole.out, output, first_column);
    }
    store(params_.out, output, first_column);
  }
  template <class T = Output, class Sums>
  DEVICE void store(const View& out, const Sums& output, int first_column) const {
    T* const first = origin<T>(out) + first_column;
    store_rows<T>(output, Config::kValueDim - first_column,
                  [&](int r) { return has_token(r) ? first + offset(out, r) : nullptr; });
  }

  DEVICE bool all_live() const { return queries().end <= work_.band.queries; }

 protected:
  DEVICE bool is_interior(int first_key) const { return u32(first_key - interior_begin_) < interior_starts_; }

  DEVICE void make_logits(Scores& scores) const {
    make_logits(scores, [](const auto&, int, int) {});
  }
  template <class Note>
  DEVICE void make_logits(Scores& scores, Note note) const {
    if constexpr (!kScalesAtEdges) score_.scale_if_unusual(scores);
    scores.update([&](float product, int r, int c) {
      const auto logit = score_.logit(product, place_, r, c);
      note(logit, r, c);
      return score_.allows(place_, r, c) ? logit.value : -kInfinity;
    });
  }

  DEVICE void hide_unseen(Scores& scores) const {
    if constexpr (Config::kIndexed) {
      entries_.hide_skipped(place_.chosen, scores);
    } else if constexpr (Config::kListed) {
      if (rarely(partial_)) {
        if constexpr (kScalesAtEdges) score_.scale_if_unusual(scores);
        bits_.hide(scores);
      }
    } else if (rarely(!is_interior(place_.first_key))) {
      if constexpr (kScalesAtEdges) score_.scale_if_unusual(scores);
      const bool before = place_.first_key < interior_begin_;
      if (!before || interior_starts_ == 0) hide(scores, [](Range seen, int key) { return key >= seen.end; });
      if (before) hide(scores, [](Range seen, int key) { return key < seen.begin; });
    }
  }

  DEVICE auto find_partial_steps() const {
    if constexpr (Config::kListed)
      return PartialSteps(params_.lists, work_.walk, work_.first_step, kScalesAtEdges && score_.scales_first());
    else
      return None{};
  }

  DEVICE bool is_live(int r) const { return place_.query(r) < work_.band.queries; }

  DEVICE float descale(const View& view) const {
    if constexpr (Config::kDescale)
      return view.data ? *locate<const float>(view, work_.sequence.batch, work_.kv_head) : 1;
    else
      return 1;
  }

  DEVICE float sink(int r) const {
    if constexpr (kPresent<Sink>)
      return work_.split == 0 ? to_float(*locate<const Sink>(params_.sink, 0, place_.head(r))) : -kInfinity;
    else
      return -kInfinity;
  }

  DEVICE bool has_token(int r) const {
    constexpr int kUsedRows = Work::kTileQueries * Config::kPackedHeads;
    const bool spare = kUsedRows < Config::kQueries && place_.row(r) >= kUsedRows;
    return !spare & (place_.query(r) < work_.sequence.queries.capacity);
  }

  // Where the tile's first row goes, and how far from it the lane's r-th does.
  template <class T>
  DEVICE T* origin(const View& view) const {
    return locate<T>(view, work_.sequence.queries.entry, work_.head,
                     work_.first_output + work_.first_query_for(place_.first_row)) +
           (Config::kSplit ? work_.split * view.split : 0);
  }
  DEVICE i64 offset(const View& view, int r) const {
    return place_.row(r) / Config::kPackedHeads * view.token + place_.row(r) % Config::kPackedHeads * view.head;
  }

  // Masks one side of the band.
  template <class Outside>
  DEVICE void hide(Scores& scores, Outside outside) const {
    Place place = place_;
    place.first_query = opaque(place.first_query);  // or each row's range is kept in registers for these few tiles
    scores.update([&](float score, int r, int c) {
      return outside(place.in(work_.band, r), Scores::column_offset(c)) ? -kInfinity : score;
    });
  }

  const AttentionParams& params_;
  const Work& work_;
  Place place_;
  Score<Config, Place> score_;
  Softmax<Scores, Weight, typename Config::Element, kTight> softmax_;
  Dropout<Place, Config::kDropout> dropout_;
  Walker<Config::kListed> walker_;
  If<Config::kListed, PartialSteps> partial_steps_;
  bool partial_;
  If<Config::kListed, MaskBits<Config, Place>> bits_;
  If<Config::kIndexed, ChosenEntries<Config::kKeys>> entries_;
  // A tile is on no edge if its first key is one of so many, from this one on.
  int interior_begin_;
  u32 interior_starts_;
  int carefree_from_, fetched_step_;  // of the optimistic loop
};

}  // namespace flash_ck
