// The forward pass on CDNA, in ping-pong. A SIMD holds two of a block's eight waves, and one runs a barrier behind the
// other, so that one multiplies while the other weighs its scores and copies. Tiles come last first.
//
//   early wave    | PV(t)   QK(t+1) | softmax(t+1)    | PV(t+1) QK(t+2) |
//   late wave     | softmax(t)      | PV(t)   QK(t+1) | softmax(t+1)    |
#pragma once

#include "pipelines/forward_rows.h"
#include "pipelines/key_stream.h"
#include "tile/overlap.h"

namespace flash_ck {

template <class Config>
struct CdnaForward {
  using Params = AttentionParams;
  using Work = ForwardWork<Config>;
  using Stream = KeyStream<Config>;
  using Product = Mma<typename Config::Element, Config::kBlockSize>;

  static constexpr int kWaves = Config::kWaves, kThreads = kWaves * kWaveSize, kOccupancy = Config::kOccupancy;
  static constexpr int kWaveRows = Config::kQueries / kWaves, kKeys = Config::kKeys;
  static constexpr int kDepth = Stream::kDepth, kWidth = Stream::kWidth;
  static_assert(Config::kStages == 3, "one is being written, one is ready, and the late waves still read the third");

  using Scores = Fragment<Config::kBlockSize, kWaveRows, kKeys>;
  using Sums = Fragment<Config::kBlockSize, kWaveRows, kWidth>;
  using Rows = ForwardRows<Config, Scores>;
  static_assert(Scores::kLaneRows == 1);

  // What one phase of products reads: a tile's values, and the keys of the tile that comes next.
  struct Stage {
    typename Stream::ValueTile values;
    typename Stream::KeyTile keys;
  };
  struct Shared {
    Stage stages[Config::kStages];
  };

  // The stages, as a wave sees them while it works on `step`.
  class Ring {
   public:
    int step;

    DEVICE Ring(const Params& params, const Work& work, Shared& shared)
        : step(work.walk.steps.end - 1),
          stream_(params, work),
          before_(&shared.stages[0]),
          now_(&shared.stages[1]),
          after_(&shared.stages[2]) {
      value_pages_ = key_pages_ = stream_.pages_of(step);
      fetch(*before_, step - 1);
      write(*before_);
      fetch(*now_, step - 2);
      write(*now_);
      if constexpr (Config::kAsync) async_wait<0>();
      fetch(*after_, step - 3);
    }

    DEVICE auto keys() const { return before_->keys.rows(); }
    DEVICE auto values() const { return now_->values.columns(); }
    DEVICE auto next_keys() const { return now_->keys.rows(); }

    // Ends the copies into the stage after this one.
    DEVICE void commit() {
      write(*after_);
      if constexpr (Config::kAsync) async_wait<0>();
    }

    // Starts those for the stage after that. A direct copy has to wait for the barrier that follows `commit`.
    DEVICE void fetch() { fetch(*before_, step - 4); }

    // The same in a product's gaps: each load's address, the load, and at last the look at the block table.
    template <class Gap>
    DEVICE void fetch_in(Gap gap) {
      gap.template share<2 * Stream::loads() + 1>([&](int i) {
        if (i == 2 * Stream::loads())
          look_up(step - 4);
        else if (i % 2 == 0)
          pin(source_ = stream_.source(i / 2, key_pages_, value_pages_));
        else
          stream_.start(i / 2, before_->keys, before_->values, source_);
      });
    }

    DEVICE void advance() {
      Stage* const oldest = before_;
      before_ = now_, now_ = after_, after_ = oldest;
      --step;
    }

   private:
    // Tiles past the last one are fetched too, as copies of one live row, which spares the loop a branch.
    DEVICE void fetch(Stage& stage, int next_key_step) {
      stream_.fetch_keys(stage.keys, key_pages_);
      stream_.fetch_values(stage.values, value_pages_);
      look_up(next_key_step);
    }

    DEVICE void write(Stage& stage) {
      stream_.commit_keys(stage.keys);
      stream_.commit_values(stage.values);
    }

    DEVICE void look_up(int key_step) {
      value_pages_ = key_pages_;
      key_pages_ = stream_.pages_of(key_step);
    }

    Stream stream_;
    typename Stream::Pages key_pages_, value_pages_;  // of the next fetch
    const typename Config::Element* source_;
    Stage *before_, *now_, *after_;
  };

  // The wave that multiplies goes first: its few instructions keep the matrix pipe fed.
  template <int kPriority>
  static DEVICE void change_phase() {
    schedule_fence();
    block_sync();
    set_priority<kPriority>();
    schedule_fence();
  }

  // The tiles that only other waves' queries see.
  static DEVICE void copy_down_to(int step, Ring& ring) {
    NO_UNROLL
    for (; ring.step >= step; ring.advance()) {
      block_sync();
      ring.commit();
      block_sync();
      ring.fetch();
    }
  }

  static DEVICE void attend(const Params& params, const Work& work, Rows& rows, Sums& sums, Shared& shared) {
    Operands<Product, kWaveRows, kDepth> queries;
    queries.template load<Config::kHeadDim>([&](int r) { return rows.query_row(params.q, r); });
    const Range own = work.steps_of(rows.queries());
    const bool late = wave_index() >= kWaves / 2;
    Ring ring(params, work, shared);
    block_sync();
    if (late) block_sync();

    if (!own.empty()) {
      copy_down_to(own.end, ring);
      // Each product's first operands are read before the barrier or the product that it follows.
      OverlappedProduct<Product, kDepth, Scores> qk;
      OverlappedProduct<Product, kKeys, Sums> pv;
      rows.begin(ring.step);
      rows.fetch_bits(ring.step);
      qk.start(queries, ring.keys());
      NO_UNROLL
      do {
        Scores scores;
        scores.clear();
        qk.finish(scores, queries, ring.keys(), [](auto) {});
        rows.draw();

        change_phase<0>();
        rows.weigh(scores);
        rows.rescale(sums);
        Operands<Product, kWaveRows, kKeys> weights;
        pv.start(weights, ring.values());
        schedule_fence();
        weights.round([&](int r, int c) {
          if constexpr (Config::kDropout)
            pin(scores(r, c));  // or it is dropped after its rounding, half a word at a time
          return scores(r, c);
        });
        ring.commit();
        if constexpr (!Config::kAsync) ring.fetch();
        rows.begin(max(ring.step - 1, own.begin));
        rows.fetch_bits(max(ring.step - 1, own.begin));
        UNROLL
        for (const auto& operand : weights.operands[0]) pin(operand);
        pin(rows.sum_of_weights(0));  // all of this phase's work is to end in it

        change_phase<1>();
        pv.finish(sums, weights, ring.values(), [&](auto gap) {
          if constexpr (Config::kAsync) ring.fetch_in(gap);
          gap.reads_ended([&] { qk.start(queries, ring.next_keys()); });
        });
        ring.advance();
      } while (ring.step >= own.begin);
    }
    copy_down_to(work.walk.steps.begin, ring);
    if (!late) block_sync();
    if constexpr (Config::kAsync) async_wait<0>();  // the next block may be given this LDS
  }

  static DEVICE void run(const Params& params, Shared& shared) {
    const Work work = Work::find(params, block_index());
    if (!work.exists()) return;
    Rows rows(params, work, wave_index() * kWaveRows);
    Sums sums;
    sums.clear();
    if (!work.walk.steps.empty()) attend(params, work, rows, sums, shared);
    rows.normalise(sums, rows.finish());
    rows.store(sums);
  }
};

}  // namespace flash_ck
