// Whether a mask hides a tile, shows it, or does some of each: three ways to tell, the cheapest first.
#pragma once

#include "attention/mask.h"
#include "attention/mod_bounds.h"
#include "pipelines/lister_grid.h"

namespace flash_ck {

using Verdict = Bounds<bool>;  // whether a tile shows all of its scores, and whether any

constexpr int kListerLoads = 8;  // that each lane has in flight, in the loops that have nothing else to do

template <class Config>
struct TileVerdicts {
  using Mask = typename Config::Mask;
  using Function = typename Config::MaskBounds;
  using Queries = ListerLine<Config, true>;
  using Keys = ListerLine<Config, false>;
  static constexpr bool kForward = !Config::kBackward;
  static constexpr int kHeads = Config::kPackedHeads, kTerms = Function::kTerms;
  // A block's waves hold a tile's scores just as the pipeline's do.
  using Scores = Fragment<Config::kBlockSize, Config::kWaveRows, kForward ? Config::kKeys : Config::kQueries>;
  using Place = If<kForward, QueriesDown<Scores, kHeads>, KeysDown<Scores>>;
  using Bits = MaskBits<Config, Place>;

  // A wave finds the extremes of the mask function's terms in one row's or one column's tokens.
  template <bool kOfQueries>
  static DEVICE void find_extremes(const AttentionParams& params, const ListerLine<Config, kOfQueries>& line) {
    if constexpr (kTerms > 0) {
      const Range tokens = line.live_tokens();
      if (!line.listed || tokens.empty()) return;
      Bounds<i64> found[kTerms];
      UNROLL
      for (Bounds<i64>& term : found) term = bounds::none<i64>();
      constexpr int kTokens = ListerLine<Config, kOfQueries>::kTokens;
      constexpr int kPairs = kTokens * (Function::kReadsHead ? kHeads : 1);
      NO_UNROLL
      for (int first = 0; first < kPairs; first += kListerLoads * kWaveSize) {
        UNROLL
        for (int step = 0; step < min(kListerLoads, ceil_div(kPairs, kWaveSize)); ++step) {
          const u32 pair = min(first + step * kWaveSize + lane_index(), kPairs - 1);
          const int batch = line.sequence.batch, head = line.head() + pair / kTokens;
          const int token = min<int>(tokens.begin + pair % kTokens, tokens.end - 1);
          const Terms<kTerms> terms = kOfQueries ? Function::query_terms(batch, head, token, params.captured)
                                                 : Function::key_terms(batch, head, token, params.captured);
          UNROLL
          for (int i = 0; i < kTerms; ++i) found[i] = bounds::either(found[i], bounds::of(terms.values[i]));
        }
      }
      UNROLL
      for (int i = 0; i < kTerms; ++i) {
        const Bounds<i64> all = reduce_lanes<kWaveSize>(found[i], [](auto a, auto b) { return bounds::either(a, b); });
        if (lane_index() == 0) line.extremes(params.lists)[i] = {all.least, all.most};
      }
    }
  }

  // A thread's verdict, by the band and by the mask function on those extremes.
  static DEVICE Verdict by_intervals(const AttentionParams& params, const Queries& queries, const Keys& keys) {
    // The forward pass drops a dead query's results, whatever it saw. Backward, it must have no weight.
    const bool in_band = kForward ? keys.band.keys_of_all(queries.tokens()).contains(keys.tokens())
                                  : keys.band.queries_of_all(keys.tokens()).contains(queries.tokens());
    return bounds::bit_and({in_band, true}, Function::visible(queries.extremes(params.lists),
                                                              keys.extremes(params.lists), params.captured));
  }

  // A wave's verdict, by `attn_mask`. An axis that is broadcast is read once.
  static DEVICE Verdict by_scanning(const AttentionParams& params, const Queries& of_queries, const Keys& of_keys) {
    constexpr bool kByRuns = Config::kAlignedMask && sizeof(Mask) == 1;
    using Run = If<kByRuns, u64, Mask>;
    constexpr int kRunKeys = sizeof(Run) / sizeof(Mask), kRuns = Config::kKeys / kRunKeys;
    const View& mask = params.mask;
    const Range queries = of_queries.live_tokens(), wanted = of_keys.live_tokens();
    const Range keys = wanted & Range{0, params.bias_keys};
    Verdict verdict{keys.end == wanted.end, false};
    if (keys.empty()) return verdict;

    const int lines = mask.token ? queries.size() : 1, last_run = ceil_div(keys.size(), kRunKeys) - 1;
    for (int head = of_keys.head(); head < of_keys.head() + (mask.head ? kHeads : 1); ++head) {
      const Mask* origin = of_keys.sequence.queries.template token<const Mask>(mask, head, queries.begin);
      for (int first = 0; first < lines * kRuns && (verdict.least || !verdict.most);
           first += kListerLoads * kWaveSize) {
        bool all = verdict.least, any = verdict.most;
        UNROLL
        for (int step = 0; step < kListerLoads; ++step) {
          const u32 i = first + step * kWaveSize + lane_index();
          const int line = min<int>(i / kRuns, lines - 1), key = keys.begin + min<int>(i % kRuns, last_run) * kRunKeys;
          const Run run = *reinterpret_cast<const Run*>(origin + line * mask.token + key * (kByRuns ? 1 : mask.column));
          constexpr u64 kOnes = 0x0101010101010101;
          all &= kByRuns ? ((run - kOnes) & ~run & kOnes << 7) == 0 : run != 0;  // no byte borrows
          any |= run != 0;
        }
        verdict = {!wave_any(!all), wave_any(any)};
      }
    }
    return verdict;
  }

  // A wave's verdict on its own rows of the tile, by each of their scores; and its lanes' bits.
  static DEVICE Verdict by_elements(const AttentionParams& params, const Queries& queries, const Keys& keys,
                                    int first_row, typename Bits::Bits& bits) {
    Place place;
    if constexpr (kForward)
      place = {queries.tokens().begin, keys.head(), first_row, keys.tokens().begin};
    else
      place = {queries.tokens().begin, keys.head(), keys.tokens().begin + first_row};
    typename Bits::Bits dead = bits = 0;
    UNROLL
    for (int block = 0; block < Scores::kColumnBlocks; ++block) bits |= Bits::test(params, keys.sequence, place, block);
    bits &= Bits::in_band(keys.band, place);
    if constexpr (kForward) {
      UNROLL
      for (int r = 0; r < Scores::kLaneRows; ++r) dead |= place.query(r) < keys.band.queries ? 0 : Bits::of_row(r);
    }
    return {!wave_any((bits | dead) != Bits::kAll), wave_any((bits & ~dead) != 0)};
  }
};

}  // namespace flash_ck
