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
    Team::run([&] { shared.init(params, Team::kConsumerWaves); },
              [&](int wave) {
                if (wave == kLoadingWave)
                  shared.load(params);
                else if (wave == kSchedulingWave)
                  shared.queue.schedule(params.attention);
                else if constexpr (kWidens)
                  shared.widen_values(wave - 2);
              },
              [&](int wave) { HopperForward(params, shared, wave).consume(); });
  }

 private:
  static constexpr bool kWidens = Shared::kWideningWaves > 0;
  static constexpr bool kPaired = Config::kOptimistic, kReusesQueries = Shared::kReusesQueries;
  static_assert(Config::kOptimistic || !kReusesQueries);
  using Scores = Fragment<16, 16, kKeys>;
  using Sums = Fragment<16, 16, Shared::kWidth>;
  using Weight = typename Shared::Weight;
  using Weights = Operands<Mma<Weight, 16>, 16, kKeys>;
  using Rows = ForwardRows<Config, Scores, Weight>;
  using Cursor = typename Channel<Config::kStages>::Cursor;
  // ptxas hoists a release's arithmetic above the ping-pong's signal, which costs 5% at head dim 64. With a stage to
  // spare, the keys can wait until after the softmax.
  static constexpr bool kReleasesKeysLate = Config::kPingPong && Config::kStages > 2;
  // Named barriers, one of each kind for each warpgroup. 0 is block_sync's.
  static constexpr int kPingPongBarriers = 1, kGroupBarriers = kPingPongBarriers + kGroups;

  DEVICE HopperForward(const Params& params, Shared& shared, int wave)
      : params_(params), shared_(shared), group_(wave / kGroupWaves), first_row_(wave * 16) {}

  DEVICE void consume() {
    if (group_ == kGroups - 1) ping_pong_arrive();
    Rows::wait_for_bias();
    shared_.queue.for_each([&](const Work& work) {
      Rows rows(params_.attention, work, first_row_);
      Sums sums;
      sums.clear();
      const Range steps = wave_uniform(work.walk.steps);
      const Range own = wave_uniform(work.steps_of(work.queries_of_rows(group_ * kGroupRows, kGroupRows)));
      if (!steps.empty()) shared_.query_channel.wait(query_count_);
      if (own.empty()) {
        if (!steps.empty()) {
          kReusesQueries ? release_output() : shared_.query_channel.release(query_count_);
          ++query_count_;
        }
        skip(steps.size() + (kPaired && !steps.empty()), 1 + kPaired);
        rows.normalise(sums, rows.finish());
      } else {
        skip(steps.end - own.end);
        if constexpr (Config::kOptimistic)
          rows.normalise(sums, attend_optimistically(work, own, rows, sums));
        else
          rows.normalise(sums, attend(work, own, rows, sums));
        skip(own.begin - steps.begin);
      }
      store(work, rows, sums, !steps.empty());
    });
  }

  DEVICE typename Rows::Normalisers attend(const Work& work, Range steps, Rows& rows, Sums& sums) {
    const Range live = wave_uniform(work.live_keys_by_step());
    Scores scores;
    Weights weights;
    auto round_weights = [&] { weights.round([&](int r, int c) { return scores(r, c); }); };
    int step = steps.end - 1;
    // ptxas moves a wgmma wait up as far as it can, and this branch is also what keeps the softmax above one.
    Cursor keys = cursor_;
    auto look_ahead = [&](int next_step) {
      if (next_step < steps.begin) return release_queries();
      rows.begin(next_step);
      shared_.key_channel.wait(keys.next());
    };

    rows.begin(step);
    rows.fetch_bits(step);
    auto queries = take_queries();
    shared_.key_channel.wait(keys);
    start_scores(scores, queries, keys);
    rows.draw();
    wait_for_products<0>(scores);
    shared_.key_channel.release(keys);
    rows.weigh(scores);
    look_ahead(step - 1);
    round_weights();
    if (step > steps.begin) clear_dead_values(live, step);  // only the first tile and the last can have any

    NO_UNROLL
    for (; step > steps.begin; --step, cursor_ = keys) {
      keys = keys.next();
      rows.fetch_bits(step - 1);
      ping_pong_wait();
      start_scores(scores, queries, keys);
      start_sums(sums, weights);
      ping_pong_arrive();
      rows.draw();

      wait_for_products<1>(scores);
      if (!kReleasesKeysLate) shared_.key_channel.release(keys);
      rows.weigh(scores);
      pin(scores);
      look_ahead(step - 2);

      wait_for_products<0>(sums, weights);
      if (kReleasesKeysLate) shared_.key_channel.release(keys);
      value_channel().release(cursor_);
      round_weights();
      rows.rescale(sums);
    }
    return end_sums(live, step, rows, sums, weights);
  }

  // With three warpgroups or more, the others' products hide a softmax, and what counts is its number of instructions.
  DEVICE typename Rows::Normalisers attend_optimistically(const Work& work, Range steps, Rows& rows, Sums& sums) {
    auto& channel = shared_.key_channel;
    const Range live = wave_uniform(work.live_keys_by_step());
    Scores scores;
    Weights weights;
    int step = steps.end - 1;
    auto end_scores = [&] {
      channel.release(cursor_);
      cursor_ = cursor_.next();
      if (Config::kQueryStages == 1 && step == steps.begin) release_queries();
    };

    rows.begin(step);
    rows.fetch_bits(step);
    auto queries = take_queries();
    channel.wait(cursor_);
    start_scores(scores, queries, cursor_);
    rows.draw();
    wait_for_products<0>(scores);
    end_scores();
    rows.weigh(scores);
    rows.fetch_next_bias(step);
    weights.round([&](int r, int c) { return scores(r, c); });
    rows.look_ahead(step);
    if constexpr (kReusesQueries) release_output();
    if (step > steps.begin) clear_dead_values(live, step);

    NO_UNROLL
    while (step > steps.begin) {
      rows.begin(--step, !Rows::kEarlyBias);
      channel.wait(cursor_);
      ping_pong_wait();
      start_scores(scores, queries, cursor_);
      start_product<Sum::kAdd, T, kKeys>(sums, weights, shared_.values[cursor_.stage].columns());
      ping_pong_arrive();
      rows.draw();
      wait_for_products<0>(scores, sums, weights);
      end_scores();
      rows.weigh_optimistically(step, scores, weights, sums);
    }
    if (Config::kQueryStages > 1 && !kReusesQueries) release_queries();
    return end_sums(live, step, rows, sums, weights);
  }

  DEVICE typename Rows::Normalisers end_sums(Range live, int step, const Rows& rows, Sums& sums, Weights& weights) {
    clear_dead_values(live, step);
    start_sums(sums, weights);
    const auto normalisers = rows.finish();
    wait_for_products<0>(sums, weights);
    value_channel().release(cursor_);
    cursor_ = cursor_.next();
    ++query_count_;
    return normalisers;
  }

  // Lets tiles go by that only other warpgroups see. An item's first tile is outside the ping-pong.
  DEVICE void skip(int steps, int outside_ping_pong = 0) {
    NO_UNROLL
    for (int i = 0; i < steps; ++i, cursor_ = cursor_.next()) {
      shared_.key_channel.wait(cursor_);
      shared_.key_channel.release(cursor_);
      if (i >= outside_ping_pong) ping_pong_wait(), ping_pong_arrive();
      if constexpr (kPaired) continue;
      value_channel().wait(cursor_);
      value_channel().release(cursor_);
    }
  }

  DEVICE auto& query_tile() { return shared_.query_stage(query_count_).queries; }

  DEVICE auto take_queries() {
    if constexpr (Config::kQueriesInRegisters) {
      Operands<Mma<T, 16>, 16, round_up(Config::kHeadDim, 32 / sizeof(T))> queries;
      query_tile().read(queries, first_row_);
      pin(queries);
      proxy_fence();
      wave_sync();
      shared_.query_channel.release(query_count_);
      return queries;
    } else {
      auto queries = query_tile().rows(group_ * kGroupRows);
      if constexpr (Config::kQueryStages > 1) queries.start = wave_uniform(queries.start);  // or each step works it out
      return queries;
    }
  }

  template <class Queries>
  DEVICE void start_scores(Scores& scores, Queries& queries, Cursor keys) {
    start_product<Sum::kSet, T, Config::kHeadDim>(scores, queries, shared_.keys[keys.stage].rows());
  }

  DEVICE void release_queries() {
    if constexpr (!Config::kQueriesInRegisters) shared_.query_channel.release(query_count_);
  }

  // That of the item before, which TMA has had time to read.
  DEVICE void release_output() {
    bulk_wait_read();
    if (query_count_ > 0) shared_.query_channel.release(query_count_ - 1);
  }
  DEVICE auto& output_tile() {
    if constexpr (kReusesQueries)
      return shared_.query_stage(query_count_ - 1).output;
    else
      return shared_.output;
  }

  DEVICE auto& value_channel() {
    return kPaired ? shared_.key_channel : kWidens ? shared_.wide_channel : shared_.value_channel;
  }

  DEVICE void start_sums(Sums& sums, Weights& weights) {
    const u32 stage = cursor_.stage;
    value_channel().wait(cursor_);
    if constexpr (kWidens)
      start_product<Sum::kAdd, Weight, kKeys>(sums, weights, shared_.wide_values[stage].columns());
    else
      start_product<Sum::kAdd, T, kKeys>(sums, weights, shared_.values[stage].columns());
  }

  // Each warpgroup clears all of the dead rows, and so waits for no other.
  DEVICE void clear_dead_values(Range live, int step) {
    if (kWidens || !rarely(!live.contains(Shared::keys_of(step)))) return;
    value_channel().wait(cursor_);
    shared_.values[cursor_.stage].clear_rows_outside(live - step * kKeys, thread_index() % kGroupThreads,
                                                     kGroupThreads);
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

  // TMA stores all of a wave's 16 rows, and nothing may be written past a sequence's end.
  DEVICE void store(const Work& work, const Rows& rows, const Sums& output, bool had_queries) {
    if constexpr (Config::kStagesOutput) {
      const Span& span = work.sequence.queries;
      static_assert(16 % Config::kPackedHeads == 0);
      const int first_query = work.first_query_for(first_row_) + u32(first_row_) / Config::kPackedHeads;
      if (first_query + 16 / Config::kPackedHeads <= span.capacity && (had_queries || !kReusesQueries)) {
        Operands<Mma<typename Config::Output, 16>, 16, Sums::kColumns> rounded;
        rounded.round([&](int r, int c) { return output(r, c); });
        if constexpr (!kReusesQueries) bulk_wait_read(), wave_sync();
        output_tile().write(rounded, first_row_);
        proxy_fence();
        wave_sync();
        if (lane_index() == 0) {
          output_tile().store(params_.out, work.head, span.first + first_query, span.entry, first_row_);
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
  Cursor cursor_ = 0;    // at the next tile of values
  u32 query_count_ = 0;  // the tiles of queries that are done with
};

}  // namespace flash_ck
