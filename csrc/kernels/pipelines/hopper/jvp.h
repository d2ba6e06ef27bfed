// The forward pass with its tangent, on wgmma. Two sets of sums leave a warpgroup no registers for a product beside its
// softmax. So the warpgroups take turns at their scores, and each one's softmax hides under the others' products.
#pragma once

#include "pipelines/hopper/jvp_loads.h"
#include "pipelines/jvp_rows.h"

namespace flash_ck {

template <class Config>
class HopperJvp {
  using Work = ForwardWork<Config>;
  using T = typename Config::Element;
  static constexpr int kGroups = Config::kQueries / kGroupRows, kKeys = Config::kKeys;
  using Team = Roles<kGroups, (kGroups > 2 ? 32 : 24)>;

 public:
  using Params = HopperParams;
  using Shared = JvpBuffers<Config>;
  static constexpr int kThreads = Team::kThreads, kOccupancy = 1;

  static DEVICE void run(const Params& params, Shared& shared) {
    Team::run([&] { shared.init(Team::kConsumerWaves); },
              [&](int wave) {
                if (wave == kLoadingWave)
                  shared.load(params);
                else if (wave == kSchedulingWave)
                  shared.queue.schedule(params.attention);
              },
              [&](int wave) { HopperJvp(shared, wave).consume(params.attention, wave * 16); });
  }

 private:
  using Scores = Fragment<16, 16, kKeys>;
  using Sums = Fragment<16, 16, Shared::kWidth>;
  using Weights = Operands<Mma<T, 16>, 16, kKeys>;
  using Rows = JvpRows<Config, Scores>;
  // Named barriers, one of each kind for each warpgroup. 0 is block_sync's.
  static constexpr int kTurnBarriers = 1, kGroupBarriers = kTurnBarriers + kGroups;

  DEVICE HopperJvp(Shared& shared, int wave) : shared_(shared), group_(wave / kGroupWaves) {}

  DEVICE void consume(const AttentionParams& params, int first_row) {
    if (group_ == kGroups - 1) pass_turn();
    shared_.queue.for_each([&](const Work& work) {
      Rows rows(params, work, first_row);
      Sums out, dout;
      out.clear();
      dout.clear();
      if (const Range steps = wave_uniform(work.walk.steps); !steps.empty()) attend(work, steps, rows, out, dout);
      rows.finish(out, dout);
    });
  }

  DEVICE void attend(const Work& work, Range steps, Rows& rows, Sums& out, Sums& dout) {
    const Range live = wave_uniform(work.live_keys_by_step());
    shared_.query_channel.wait(query_count_);
    NO_UNROLL
    for (int step = steps.end - 1; step >= steps.begin; --step, cursor_ = cursor_.next()) {
      Scores scores, tangents;
      rows.begin(step);
      rows.fetch_bits(step);
      shared_.key_channel.wait(cursor_);
      wait_for_turn();
      start_scores(scores, tangents);
      pass_turn();
      rows.draw();
      wait_for_products<0>(scores);
      if constexpr (Config::kQueryTangent || Config::kKeyTangent) pin(tangents);
      shared_.key_channel.release(cursor_);
      if (step == steps.begin) shared_.query_channel.release(query_count_++);

      Weights weights, weighted;
      rows.weigh(scores, tangents, weights, weighted, out, dout);

      shared_.value_channel.wait(cursor_);
      clear_dead_values(live - step * kKeys);
      start_sums(out, dout, weights, weighted);
      wait_for_products<0>(out, dout, weights);
      if constexpr (Rows::kScoreTangent) pin(weighted);
      shared_.value_channel.release(cursor_);
    }
  }

  DEVICE void start_scores(Scores& scores, Scores& tangents) {
    auto queries = [&](int tangent) { return shared_.queries[tangent].rows(group_ * kGroupRows); };
    const auto& keys = shared_.keys[cursor_.stage];
    constexpr Sum kSecond = Config::kQueryTangent ? Sum::kAdd : Sum::kSet;
    start_product<Sum::kSet, T, Config::kHeadDim>(scores, queries(0), keys[0].rows());
    if constexpr (Config::kQueryTangent)
      start_product<Sum::kSet, T, Config::kHeadDim>(tangents, queries(1), keys[0].rows());
    if constexpr (Config::kKeyTangent)
      start_product<kSecond, T, Config::kHeadDim>(tangents, queries(0), keys[1].rows());
  }

  DEVICE void start_sums(Sums& out, Sums& dout, Weights& weights, Weights& weighted) {
    const auto& values = shared_.values[cursor_.stage];
    if constexpr (Rows::kScoreTangent) pin(weighted);  // or it would be rounded between the products
    pin(dout);
    start_product<Sum::kAdd, T, kKeys>(out, weights, values[0].columns());
    if constexpr (Rows::kScoreTangent) start_product<Sum::kAdd, T, kKeys>(dout, weighted, values[0].columns());
    if constexpr (Config::kValueTangent) start_product<Sum::kAdd, T, kKeys>(dout, weights, values[1].columns());
  }

  // Each warpgroup clears all of them, and so waits for no other.
  DEVICE void clear_dead_values(Range live) {
    if (!rarely(!live.contains(Range{0, kKeys}))) return;
    UNROLL
    for (auto& tile : shared_.values[cursor_.stage])
      tile.clear_rows_outside(live, thread_index() % kGroupThreads, kGroupThreads);
    proxy_fence();
    named_sync(kGroupBarriers + group_, kGroupThreads);
  }

  DEVICE void wait_for_turn() const {
    if constexpr (Config::kPingPong) named_sync(kTurnBarriers + group_, 2 * kGroupThreads);
  }
  DEVICE void pass_turn() const {
    if constexpr (Config::kPingPong) named_arrive(kTurnBarriers + (group_ + 1) % kGroups, 2 * kGroupThreads);
  }

  Shared& shared_;
  const int group_;
  typename Channel<Config::kStages>::Cursor cursor_ = 0;
  u32 query_count_ = 0;  // the tiles of queries that are done with
};

}  // namespace flash_ck
