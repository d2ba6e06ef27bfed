// The forward pass on wgmma. Each consumer warpgroup owns 64 rows of the tile, and runs one tile's softmax while the
// tensor cores multiply the tile before by its values.
#pragma once

#include "pipelines/forward_rows.h"
#include "pipelines/hopper/forward_loads.h"

namespace flash_ck {

template <class Config>
class HopperForward {
  using Work = ForwardWork<Config>;
  using T = typename Config::Element;
  static constexpr int kGroups = Config::kQueries / kGroupRows, kKeys = Config::kKeys;
  using Team = Roles<kGroups, (kGroups > 2 ? 32 : 40)>;

 public:
  using Params = HopperParams;
  using Shared = ForwardBuffers<Config>;
  static constexpr int kThreads = Team::kThreads, kOccupancy = 1;

  static DEVICE void run(const Params& params, Shared& shared) {
    Team::run([&] { shared.init(Team::kConsumerWaves); },
              [&](int wave) {
                if (wave == 0)
                  shared.load(params);
                else if (wave == 1)
                  shared.queue.schedule(params.attention);
                else if constexpr (kWidens)
                  shared.widen_values(wave - 2);
              },
              [&](int wave) { HopperForward(params, shared, wave).consume(); });
  }

 private:
  static constexpr bool kWidens = Shared::kWideningWaves > 0;
  using Scores = Fragment<16, 16, kKeys>;
  using Sums = Fragment<16, 16, Shared::kWidth>;
  using Weight = typename Shared::Weight;
  using Weights = Operands<Mma<Weight, 16>, 16, kKeys>;
  using Rows = ForwardRows<Config, Scores, Weight>;
  // ptxas hoists a release's arithmetic above the ping-pong's signal, which costs 5% at head dim 64. With a stage to
  // spare, the keys can wait until after the softmax.
  static constexpr bool kReleasesKeysLate = Config::kPingPong && Config::kStages > 2;
  // Named barriers, one of each kind for each warpgroup. 0 is block_sync's.
  static constexpr int kPingPongBarriers = 1, kGroupBarriers = kPingPongBarriers + kGroups;

  DEVICE HopperForward(const Params& params, Shared& shared, int wave)
      : params_(params), shared_(shared), group_(wave / kGroupWaves), first_row_(wave * 16) {}

  DEVICE void consume() {
    if (group_ == kGroups - 1) ping_pong_arrive();
    shared_.queue.for_each([&](const Work& work) {
      Rows rows(params_.attention, work, first_row_);
      Sums sums;
      sums.clear();
      const Range steps = wave_uniform(work.walk.steps);
      const Range own = wave_uniform(work.steps_of(work.queries_of_rows(group_ * kGroupRows, kGroupRows)));
      if (!steps.empty()) shared_.query_channel.wait(query_count_);
      if (own.empty()) {
        if (!steps.empty()) shared_.query_channel.release(query_count_++);
        skip(steps.size(), false);
        rows.normalise(sums, rows.finish());
      } else {
        skip(steps.end - own.end);
        rows.normalise(sums, attend(work, own, rows, sums));
        skip(own.begin - steps.begin);
      }
      store(work, rows, sums);
    });
  }

  DEVICE auto attend(const Work& work, Range steps, Rows& rows, Sums& sums) {
    const Range live = wave_uniform(work.live_keys_by_step());
    Scores scores;
    Weights weights;
    auto round_weights = [&] { weights.round([&](int r, int c) { return scores(r, c); }); };
    int step = steps.end - 1;
    // ptxas moves a wgmma wait up as far as it can, and this branch is also what keeps the softmax above one.
    auto look_ahead = [&](int next_step, u32 next_count) {
      if (next_step < steps.begin) return release_queries();
      rows.begin(next_step);
      shared_.key_channel.wait(next_count);
    };

    rows.begin(step);
    rows.fetch_bits(step);
    auto queries = take_queries();
    shared_.key_channel.wait(count_);
    start_scores(scores, queries, count_);
    rows.draw();
    wait_for_products<0>(scores);
    shared_.key_channel.release(count_);
    rows.weigh(scores);
    look_ahead(step - 1, count_ + 1);
    round_weights();

    NO_UNROLL
    for (; step > steps.begin; --step, ++count_) {
      if (rows.may_hide()) clear_dead_values(live, step);
      rows.fetch_bits(step - 1);
      ping_pong_wait();
      start_scores(scores, queries, count_ + 1);
      start_sums(sums, weights);
      ping_pong_arrive();
      rows.draw();

      wait_for_products<1>(scores);
      if (!kReleasesKeysLate) shared_.key_channel.release(count_ + 1);
      rows.weigh(scores);
      pin(scores);
      look_ahead(step - 2, count_ + 2);

      wait_for_products<0>(sums, weights);
      if (kReleasesKeysLate) shared_.key_channel.release(count_ + 1);
      value_channel().release(count_);
      round_weights();
      rows.rescale(sums);
    }

    clear_dead_values(live, step);
    start_sums(sums, weights);
    const auto normalisers = rows.finish();
    wait_for_products<0>(sums, weights);
    value_channel().release(count_++);
    ++query_count_;
    return normalisers;
  }

  // Lets tiles go by that only other warpgroups see. An item's first tile is outside the ping-pong.
  DEVICE void skip(int steps, bool first_in_ping_pong = true) {
    NO_UNROLL
    for (int i = 0; i < steps; ++i, ++count_) {
      shared_.key_channel.wait(count_);
      shared_.key_channel.release(count_);
      if (i > 0 || first_in_ping_pong) ping_pong_wait(), ping_pong_arrive();
      value_channel().wait(count_);
      value_channel().release(count_);
    }
  }

  DEVICE auto take_queries() {
    if constexpr (Config::kQueriesInRegisters) {
      Operands<Mma<T, 16>, 16, round_up(Config::kHeadDim, 32 / sizeof(T))> queries;
      shared_.queries.read(queries, first_row_);
      pin(queries);
      proxy_fence();
      wave_sync();
      shared_.query_channel.release(query_count_);
      return queries;
    } else {
      return shared_.queries.rows(group_ * kGroupRows);
    }
  }

  template <class Queries>
  DEVICE void start_scores(Scores& scores, Queries& queries, u32 count) {
    start_product<Sum::kSet, T, Config::kHeadDim>(scores, queries,
                                                  shared_.keys[shared_.key_channel.stage(count)].rows());
  }

  DEVICE void release_queries() {
    if constexpr (!Config::kQueriesInRegisters) shared_.query_channel.release(query_count_);
  }

  DEVICE auto& value_channel() { return kWidens ? shared_.wide_channel : shared_.value_channel; }

  DEVICE void start_sums(Sums& sums, Weights& weights) {
    const u32 stage = value_channel().stage(count_);
    value_channel().wait(count_);
    if constexpr (kWidens)
      start_product<Sum::kAdd, Weight, kKeys>(sums, weights, shared_.wide_values[stage].columns());
    else
      start_product<Sum::kAdd, T, kKeys>(sums, weights, shared_.values[stage].columns());
  }

  // Each warpgroup clears all of the dead rows, and so waits for no other.
  DEVICE void clear_dead_values(Range live, int step) {
    if (kWidens || !rarely(!live.contains(Shared::keys_of(step)))) return;
    value_channel().wait(count_);
    shared_.values[value_channel().stage(count_)].clear_rows_outside(live - step * kKeys,
                                                                     thread_index() % kGroupThreads, kGroupThreads);
    proxy_fence();
    named_sync(kGroupBarriers + group_, kGroupThreads);
  }

  // Ping-pong: the consumers start their products one after another, so that each one's softmax hides under the others'
  // products.
  DEVICE void ping_pong_wait() const {
    if constexpr (Config::kPingPong) named_sync(kPingPongBarriers + group_, 2 * kGroupThreads);
  }
  DEVICE void ping_pong_arrive() const {
    if constexpr (Config::kPingPong)
      named_arrive(kPingPongBarriers + (group_ == kGroups - 1 ? 0 : group_ + 1), 2 * kGroupThreads);
  }

  // TMA stores whole rows of 16, and nothing may be written past a sequence's end.
  DEVICE void store(const Work& work, const Rows& rows, const Sums& output) {
    if constexpr (Config::kStagesOutput) {
      const Span& span = work.sequence.queries;
      const int first_query = work.first_query + first_row_;
      if (first_query + 16 <= span.capacity) {
        Operands<Mma<typename Config::Output, 16>, 16, Sums::kColumns> rounded;
        rounded.round([&](int r, int c) { return output(r, c); });
        bulk_wait_read();
        wave_sync();
        shared_.output.write(rounded, first_row_);
        proxy_fence();
        wave_sync();
        if (lane_index() == 0) {
          shared_.output.store(params_.out, work.head, span.first + first_query, span.entry, first_row_);
          bulk_commit();
        }
        return;
      }
    }
    rows.store(output);
  }

  const Params& params_;
  Shared& shared_;
  const int group_, first_row_;
  u32 count_ = 0, query_count_ = 0;  // the tiles of values, and of queries, that are done with
};

}  // namespace flash_ck
