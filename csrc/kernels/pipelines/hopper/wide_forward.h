// The forward pass on wgmma, for heads whose sums do not fit one warpgroup. Two share the value columns of 64 rows. The
// leader makes the scores, and hands its weights to the follower through shared memory.
//
// That has room for only two tiles, one of which must always be on its way. So no softmax runs under the products of
// the tile before, as it does in forward.h; beside products of this depth, it is short.
#pragma once

#include "pipelines/forward_rows.h"
#include "pipelines/hopper/wide_loads.h"

namespace flash_ck {

template <class Config>
class HopperWideForward {
 public:
  using Params = HopperParams;
  using Shared = WideBuffers<Config>;
  static constexpr int kThreads = (3 + Config::kGathers) * kGroupThreads, kOccupancy = 1;

  static DEVICE void run(const Params& params, Shared& shared) {
    const int wave = wave_index(), group = wave / kGroupWaves;
    if (group == 0) {
      take_registers<kThreads, kProducerRegisters>();
      open_producer(wave, [&] { shared.init(); });
      if (wave == kLoadingWave) shared.load(params);
      if (wave == kSchedulingWave) shared.queue.schedule(params.attention);
    } else if (group == 1) {
      take_registers<kThreads, kLeaderRegisters>();
      block_sync();
      HopperWideForward(params, shared, wave).lead();
    } else if (!Config::kGathers || group == 2) {
      take_registers<kThreads, kFollowerRegisters>();
      block_sync();
      HopperWideForward(params, shared, wave).follow();
    } else if constexpr (Config::kGathers) {
      take_registers<kThreads, kGatherRegisters>();
      block_sync();
      shared.gather(params.attention);
    }
  }

 private:
  using Work = ForwardWork<Config>;
  using T = typename Config::Element;
  static constexpr int kKeys = Config::kKeys, kWidth = Shared::kWidth;
  static constexpr int kDivide = min(round_up(kWidth / 2, 64), kWidth);  // an operand starts on a panel
  using Scores = Fragment<16, 16, kKeys>;
  using Rows = ForwardRows<Config, Scores>;
  using Cursor = typename Channel<Config::kStages>::Cursor;
  static constexpr int kLeaderBarrier = 1;  // a named one; 0 is block_sync's

  // ptxas wants each instruction to fit the registers that a thread has at launch.
  static constexpr int kWidestProduct = Config::kGathers ? 128 : 256;
  static constexpr int kGatherRegisters = !Config::kGathers ? 0 : kSame<typename Config::CacheElement, T> ? 64 : 120;
  static constexpr int kProducerRegisters = kGatherRegisters > 64 ? 32 : 40;
  static constexpr int kFollowerRegisters = kGatherRegisters > 64 ? 160 : 168;
  static constexpr int kLeaderRegisters = min(kRegistersAtLaunch<kThreads> * (kThreads / kGroupThreads) -
                                                  (kProducerRegisters + kFollowerRegisters + kGatherRegisters),
                                              248);

  DEVICE HopperWideForward(const Params& params, Shared& shared, int wave)
      : params_(params.attention), shared_(shared), first_row_(wave % kGroupWaves * 16) {}

  DEVICE void lead() {
    u32 query_count = 0;
    Rows::wait_for_bias();
    shared_.queue.for_each([&](const Work& work) {
      const Range steps = wave_uniform(work.walk.steps);
      Rows rows(params_, work, first_row_);
      Fragment<16, 16, kDivide> sums;
      sums.clear();
      if (!steps.empty()) {
        rows.begin(steps.end - 1);
        shared_.query_channel.wait(query_count);
      }

      NO_UNROLL
      for (int step = steps.end - 1; step >= steps.begin; --step, tile_ = tile_.next()) {
        Scores scores;
        rows.fetch_bits(step);
        shared_.key_channel.wait(tile_);
        start_product<Sum::kSet, T, Config::kHeadDim>(scores, shared_.queries.rows(), shared_.keys[tile_.stage].rows());
        rows.draw();
        shared_.weight_channel.reserve(messages_);
        wait_for_products<0>(scores);
        if constexpr (!Shared::kOneTile) shared_.key_channel.release(tile_);
        if (step == steps.begin) shared_.query_channel.release(query_count++);

        Operands<Mma<T, 16>, 16, kKeys> weights;
        rows.weigh(scores);
        rows.rescale(sums);
        weights.round([&](int r, int c) { return scores(r, c); });
        shared_.weights.write(weights, first_row_);
        write_factors([&](int r) { return rows.correction(r); });

        if constexpr (!Shared::kOneTile) shared_.value_channel().wait(tile_);
        if constexpr (!Config::kGathers) clear_dead_values(work, steps, step);
        start_product<Sum::kAdd, T, kKeys, kWidestProduct>(sums, weights, shared_.values(tile_.stage).columns());
        proxy_fence();
        publish();
        if (step > steps.begin) rows.begin(step - 1);
        wait_for_products<0>(sums, weights);
        shared_.value_channel().release(tile_);
      }

      const auto normalisers = rows.finish();
      shared_.weight_channel.reserve(messages_);
      write_factors([&](int r) { return normalisers.of[r]; });
      publish();
      rows.normalise(sums, normalisers);
      rows.store(sums);
    });
  }

  DEVICE void follow() {
    shared_.queue.for_each([&](const Work& work) {
      const Range steps = wave_uniform(work.walk.steps);
      Fragment<16, 16, max(kWidth - kDivide, 16)> sums;
      sums.clear();

      NO_UNROLL
      for (int step = steps.end - 1; step >= steps.begin; --step, tile_ = tile_.next()) {
        shared_.value_channel().wait(tile_);
        const auto corrections = read_factors();
        if (rarely(wave_any((corrections.of[0] != 1) | (corrections.of[1] != 1))))
          sums.update([&](float x, int r, int) { return x * corrections.of[r]; });
        if constexpr (kWidth > kDivide)
          start_product<Sum::kAdd, T, kKeys, kWidestProduct>(sums, shared_.weights.rows(),
                                                             shared_.values(tile_.stage).columns(kDivide));
        wait_for_products<0>(sums);
        shared_.value_channel().release(tile_);
        shared_.weight_channel.release(messages_++);
      }

      const auto normalisers = read_factors();
      wave_sync();
      shared_.weight_channel.release(messages_++);
      const Rows rows(params_, work, first_row_);
      rows.normalise(sums, normalisers);
      if constexpr (kWidth > kDivide) rows.store(sums, kDivide);
    });
  }

  DEVICE float& factor(int r) const { return shared_.factors[first_row_ + Scores::lane_row() + Scores::row_offset(r)]; }

  template <class Factor>
  DEVICE void write_factors(Factor of) {
    if (Scores::lane_column() == 0) factor(0) = of(0), factor(1) = of(1);
  }
  DEVICE void publish() {
    wave_sync();
    shared_.weight_channel.publish(messages_++);
  }
  DEVICE typename Rows::Normalisers read_factors() const {
    shared_.weight_channel.wait(messages_);
    return {factor(0), factor(1)};
  }

  // For both warpgroups. Only the first tile and the last can have any.
  DEVICE void clear_dead_values(const Work& work, Range steps, int step) {
    if (!rarely((step == steps.end - 1) | (step == steps.begin))) return;
    const Range live = wave_uniform(work.live_keys_by_step()) - step * kKeys;
    if (live.contains(Range{0, kKeys})) return;
    if constexpr (Shared::kOneTile) named_sync(kLeaderBarrier, kGroupThreads);  // each wave's scores read all rows
    shared_.values(tile_.stage).clear_rows_outside(live, thread_index() % kGroupThreads, kGroupThreads);
    proxy_fence();
    named_sync(kLeaderBarrier, kGroupThreads);
  }

  const AttentionParams& params_;
  Shared& shared_;
  const int first_row_;
  Cursor tile_ = 0;
  u32 messages_ = 0;
};

}  // namespace flash_ck
