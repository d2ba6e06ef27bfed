// The forward pass on MFMA, WMMA and mma.sync. A block owns a tile of queries, a wave some of its rows, and the keys
// and values stream through shared memory, last tile first, each loaded while the one before it is used.
#pragma once

#include "pipelines/forward_rows.h"
#include "pipelines/portable/forward_tiles.h"

namespace flash_ck {

template <class Config>
struct PortableForward {
  using Params = AttentionParams;
  using Tiles = ForwardTiles<Config>;
  using Work = ForwardWork<Config>;
  using Stored = typename Config::CacheElement;
  using Product = typename Tiles::Product;
  using ValueProduct = typename Tiles::ValueProduct;

  static constexpr int kThreads = Tiles::kThreads, kOccupancy = Config::kOccupancy;
  static constexpr int kKeys = Config::kKeys, kStages = Config::kStages, kDepth = Tiles::kDepth, kWidth = Tiles::kWidth;
  // Tiles in flight. Registers hold one, and an asynchronous copy needs a stage to land in.
  static constexpr int kAhead = Config::kOnDemand ? 0 : Config::kAsync ? kStages - 1 : 1;
  static_assert(!Config::kAsync || kAhead >= 1);
  // Only where a head's row is half of a cache line did it pay to leave a stage idle.
  static constexpr bool kMayIdle = Config::kWidensLate && kAhead > 1 && kDepth <= 64;
  // A lone wave decodes as fast as it keeps loads in flight, so it refills each register as soon as that is free.
  // Pieces are waited for at once, to be put together.
  static constexpr bool kRefills = Config::kLooksAhead && min(Config::kKeyLoadBytes, Config::kValueLoadBytes) == 16;
  static_assert(!kRefills || (!Config::kAsync && kAhead == 1));
  // Where shared memory holds one tile and no more, the values take the keys' place.
  static constexpr bool kTakesTurns = Config::kOneBuffer && !KeyStream<Config>::kOneTile;
  static_assert(!Config::kOneBuffer || (kAhead == 0 && kStages == 1));
  static_assert(!Config::kWidensLate || (Config::kAsync && Config::kQueriesInRegisters));

  using Scores = typename Tiles::Scores;
  using Sums = If<Config::kWidensLate, PairedSums<typename Tiles::Sums>, typename Tiles::Sums>;
  using Rows = ForwardRows<Config, Scores, typename ValueProduct::Element>;
  // A bias in blocks is loaded a step early where that takes few registers. Unrolled, the loop need not move it then.
  static constexpr bool kEarlyBias = Rows::kEarlyBias && Scores::kLaneRows * Scores::kLaneColumns <= 16 && !kTakesTurns;
  static constexpr int kUnrolled = kEarlyBias ? 2 : 1;
  using KeyTile = typename KeyStream<Config>::KeyTile;
  using ValueTile = typename KeyStream<Config>::ValueTile;

  struct Shared {
    union {
      KeyTile keys[kStages];
      If<kTakesTurns, ValueTile> values_in_turn;
    };
    If<!KeyStream<Config>::kOneTile && !kTakesTurns, ValueTile[kStages]> own_values;
    typename Tiles::QueryRoom queries;

    DEVICE ValueTile& values(int stage) {
      if constexpr (KeyStream<Config>::kOneTile)
        return keys[stage];
      else if constexpr (kTakesTurns)
        return values_in_turn;
      else
        return own_values[stage];
    }
  };

  // Brings tiles of keys and values into the stages.
  class Stream {
   public:
    DEVICE Stream(const Params& params, const Work& work, Shared& shared)
        : work_(work), shared_(shared), stream_(params, work), idles_(kMayIdle && params.idle_stages) {}

    DEVICE int ahead() const { return kAhead - idles_; }

    DEVICE void fetch(int step, int stage) {
      if (kAhead == 0 || step >= work_.walk.steps.begin)
        stream_.fetch(shared_.keys[stage], shared_.values(stage), step);
      if constexpr (kRefills) next_pages_ = stream_.pages_of(step - 1);
      if constexpr (Config::kAsync) async_commit();
    }

    DEVICE void commit(int stage) {
      stream_.commit_keys(shared_.keys[stage]);
      stream_.commit_values(shared_.values(stage));
      if constexpr (Config::kAsync) idles_ ? async_wait<kAhead - 1 - kMayIdle>() : async_wait<kAhead - 1>();
    }

    // Commits a tile and fetches the next, whose pages are known by now.
    DEVICE void refill(int step, int stage) {
      const auto pages = next_pages_;
      next_pages_ = stream_.pages_of(step - 2);
      stream_.commit_keys(shared_.keys[stage]);
      stream_.fetch_keys(shared_.keys[stage], pages);
      schedule_fence();
      stream_.commit_values(shared_.values(stage));
      stream_.fetch_values(shared_.values(stage), pages);
    }

    // A tile's two turns in one buffer.
    DEVICE void bring_keys(int step) {
      next_pages_ = stream_.pages_of(step);
      stream_.fetch_keys(shared_.keys[0], next_pages_);
      stream_.commit_keys(shared_.keys[0]);
    }
    DEVICE void bring_values() {
      stream_.fetch_values(shared_.values(0), next_pages_);
      block_sync();
      stream_.commit_values(shared_.values(0));
      block_sync();
    }

   private:
    const Work& work_;
    Shared& shared_;
    KeyStream<Config> stream_;
    bool idles_;
    typename KeyStream<Config>::Pages next_pages_;
    static_assert(kAhead <= 1 || !KeyStream<Config>::kStaged, "registers hold one tile");
  };

  static DEVICE auto operands_of_keys(const KeyTile& keys) {
    if constexpr (Config::kWidensLate)
      return PairedRows<Product, Stored, kKeys, kDepth>(keys);
    else
      return keys.rows();
  }
  static DEVICE auto operands_of_values(const ValueTile& values) {
    if constexpr (Config::kWidensLate)
      return PairedColumns<Product, Stored, kWidth, kKeys>(values);
    else
      return values.template columns<ValueProduct>(Tiles::first_column());
  }

  static DEVICE void attend(const Params& params, const Work& work, Rows& rows, Sums& sums, Shared& shared) {
    auto queries = Tiles::load_queries(params.q, work, rows, shared.queries);
    const Range own = work.steps_of(rows.queries());
    const int last = work.walk.steps.end - 1;
    Stream stream(params, work, shared);
    UNROLL
    for (int i = 0; i < kAhead; ++i) {
      if (i < stream.ahead()) stream.fetch(last - i, i);
    }
    if constexpr (Config::kWidensLate) queries.convert();
    Rows::wait_for_bias();
    if constexpr (kEarlyBias) rows.fetch_next_bias(own.end);

    UNROLL_BY(kUnrolled)
    for (int step = last, stage = 0; step >= work.walk.steps.begin; --step, stage = (stage + 1u) % kStages) {
      if constexpr (kAhead == 0 && !kTakesTurns) stream.fetch(step, stage);
      if constexpr (kTakesTurns)
        stream.bring_keys(step);
      else if constexpr (kRefills)
        stream.refill(step, stage);
      else
        stream.commit(stage);
      block_sync();
      if constexpr (kAhead > 0 && !kRefills) stream.fetch(step - stream.ahead(), u32(stage + stream.ahead()) % kStages);

      if (kTakesTurns || own.contains(step)) {
        rows.begin(step, !kEarlyBias);
        rows.fetch_bits(step);
        rows.draw();
        Scores scores;
        scores.clear();
        multiply<Product, kDepth>(scores, queries, operands_of_keys(shared.keys[stage]));
        if constexpr (Config::kWidensLate) queries.unscale(scores);

        rows.weigh(scores);
        if constexpr (kEarlyBias) rows.fetch_next_bias(step);
        rows.rescale(sums);

        typename Tiles::Weights weights;
        weights.round([&](int r, int c) { return scores(r, c); });
        if constexpr (kTakesTurns) stream.bring_values();
        multiply<ValueProduct, kKeys, /*kLong=*/true>(sums, weights, operands_of_values(shared.values(stage)));
      }
      if constexpr (kStages == 1) block_sync();
    }
  }

  // A decode reads its length and then its descales before any key, and by now both have left the L2.
  static DEVICE void warm_up(const Params& params) {
    const u32 entry = block_index() * kWaveSize + lane_index();
    if (!Config::kFewQueries || entry >= u32(params.batch)) return;
    if (params.keys.used) prefetch_to_l2(params.keys.used + entry);
    auto prefetch = [&](const View& descale) {
      if (Config::kDescale && descale.data) prefetch_to_l2(locate<const float>(descale, entry, 0));
    };
    prefetch(params.q_descale), prefetch(params.k_descale), prefetch(params.v_descale);
  }

  static DEVICE void run(const Params& params, Shared& shared) {
    const Work work = Work::find(params, block_index());
    if (!work.exists()) return;
    Rows rows(params, work, Tiles::first_row());
    Sums sums;
    sums.clear();
    if (!work.walk.steps.empty()) attend(params, work, rows, sums, shared);
    rows.normalise(sums, rows.finish());
    rows.store(sums, Tiles::first_column());
  }
};

}  // namespace flash_ck
