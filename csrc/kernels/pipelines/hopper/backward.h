// The backward pass on wgmma. A block owns a tile of keys, with its dK and dV, and the queries stream through shared
// memory. P and dS feed dV and dK from registers. dS also goes through shared memory, since dQ needs all of the keys;
// dQ is made a step late, so that neither warpgroup waits for the other, and each computes under the other's products.
#pragma once

#include "pipelines/backward_rows.h"
#include "pipelines/hopper/backward_loads.h"

namespace flash_ck {

// One consumer warpgroup. Each takes 64 keys of its own, and makes both gradients. Where dK and dV would not fit its
// registers together, the two take the same keys and one gradient each, and only S is computed twice.
template <class Config, bool kMakesDv, bool kMakesDk>
class BackwardGroup {
  using Shared = BackwardBuffers<Config>;
  using Work = BackwardWork<Config>;
  using Step = typename Work::Step;
  using Stats = Statistics<Config>;
  using T = typename Config::Element;
  static constexpr int kQueries = Config::kQueries, kKeys = Config::kKeys;
  static constexpr int kDepth = Shared::kDepth, kWidth = Shared::kWidth;
  static constexpr bool kMakesBoth = kMakesDv && kMakesDk;
  // Past 128 columns, dK leaves no room for S beside dP, nor for dS beside dQ. Then dP waits until P has been rounded,
  // and dK reads dS from shared memory.
  static constexpr bool kCramped = kMakesBoth && kDepth > 128;

  // The warpgroups divide dQ by its queries if it has 128, and otherwise by its columns, at this one.
  static constexpr int kDivide = !kMakesBoth ? min(kDepth, 128) : kDepth > 64 ? 64 : 32;
  // An operand cannot start within a panel and run on into the next. So of three, each takes one and half of the last.
  static constexpr int kTail = kCramped ? round_up(kDepth - 128, 32) / 2 : 0;
  static constexpr int kPartColumns = kQueries > kGroupRows ? kDepth : kMakesDv ? kDivide + kTail : kDepth - kDivide;
  static_assert(kQueries == kGroupRows || kMakesBoth);

  // What the registers have room for beside S: dP, unless a bias or mask takes its place; and P, so that dV runs under
  // the making of dS.
  static constexpr bool kPairwise =
      kPresent<typename Config::Bias> || (kPresent<typename Config::Mask> && !Config::kListed);
  // A bias in blocks takes few enough registers to be loaded a step early.
  static constexpr bool kEarlyBias = Config::kBlockedBias && kDepth <= 128;
  static constexpr bool kEarlyDv = kQueries == kGroupRows;
  static constexpr bool kEarlyDp =
      kMakesDk && !kCramped && !(kMakesBoth && kPairwise && !(kEarlyBias && kEarlyDv && kDepth <= 64));

  static constexpr int kBothGroupsBarrier = 1, kGroupBarriers = 2;  // named barriers; 0 is block_sync's

  using Scores = Fragment<16, 16, kQueries>;
  using Rounded = Operands<Mma<T, 16>, 16, kQueries>;
  using Part = Fragment<16, 16, max(kPartColumns, 16)>;
  using Rows = BackwardRows<Config, Scores, kSame<typename Config::Output, float> && !Config::kDeterministic>;
  struct Gradients {
    Fragment<16, 16, kDepth> dk;
    Fragment<16, 16, kWidth> dv;
  };

 public:
  DEVICE BackwardGroup(const AttentionParams& params, Shared& shared, int wave)
      : params_(params), shared_(shared), wave_(wave) {}

  DEVICE void consume() {
    shared_.queue.for_each([&](const Work& work) {
      const HeadWalks<Config> steps = work.steps.uniform();
      Rows rows(params_, work, steps, group_row() + wave_row());
      Gradients sums;
      sums.dk.clear();
      sums.dv.clear();
      if (const Step first = steps.first(params_.lists); steps.has(first)) {
        stream(work, steps, first, rows, sums);
        if (Shared::stages_gradients(params_) && stage_gradients(work, rows, sums)) return;
      }
      if constexpr (kMakesDk) rows.store_dk(sums.dk);
      if constexpr (kMakesDv) rows.store_dv(sums.dv);
    });
  }

 private:
  DEVICE void stream(const Work& work, const HeadWalks<Config>& steps, Step step, Rows& rows, Gradients& sums) {
    const int live_queries = wave_uniform(work.band.queries);
    first_slot_ = wave_uniform(work.first_slot);
    if constexpr (kEarlyBias) rows.fetch_bias(step);
    take_queries(rows, step, query_count_);
    shared_.value_channel.wait(key_count_);
    shared_.key_channel.wait(key_count_);
    clear_rows_outside(wave_uniform(work.band.live_keys() - work.first_key), kKeys, keys(), shared_.values);

    Step before{{}, -1};
    NO_UNROLL
    for (; steps.has(step); ++count_, ++query_count_) {
      const Step next = steps.after(params_.lists, step);
      const u32 stage = shared_.query_channel.stage(query_count_);
      clear_rows_outside({0, live_queries - step.first_query()}, kQueries, shared_.queries[stage], shared_.dout[stage]);
      Rounded weights, ds;
      differentiate(step, steps.has(next) ? next : step, stage, rows, sums, weights, ds);

      auto start_dk_and_look_ahead = [&] {
        if constexpr (kCramped) {
          publish_ds();
          named_sync(kGroupBarriers + group(), kGroupThreads);
          start_product<Sum::kAdd, T, kQueries>(sums.dk, ds_tile(count_).rows(group_row()),
                                                shared_.queries[stage].columns());
        } else if constexpr (kMakesDk) {
          start_product<Sum::kAdd, T, kQueries>(sums.dk, ds, shared_.queries[stage].columns());
          publish_ds();
        } else {
          proxy_fence();  // for its reads of the statistics, which `publish_ds` otherwise covers
        }
        if (steps.has(next))
          take_queries(rows, next, query_count_ + 1);
        else if constexpr (Shared::kKeyStages > 1)
          shared_.value_channel.release(key_count_);
      };
      auto end_products = [&] {
        wait_for_products<0>();
        if constexpr (kMakesDv && !kCramped) pin(sums.dv), pin(weights);
        if constexpr (kMakesDk) pin(sums.dk);
        if constexpr (kMakesDk && !kCramped) pin(ds);
        shared_.query_channel.release(query_count_);
      };
      if (before.head < 0) {
        start_dk_and_look_ahead();
        end_products();
      } else {
        Part dq;
        start_dq(dq, count_ - 1);
        start_dk_and_look_ahead();
        // With two stages, the next queries cannot be asked for too soon.
        if constexpr (!kMakesBoth) end_products();
        wait_for_products<kMakesBoth>(dq);
        add_dq(before, dq, count_ - 1);
        if constexpr (kMakesBoth) end_products();
      }
      before = step;
      step = next;
    }

    // Sooner would gain nothing where the next item waits for its keys anyway.
    if constexpr (Shared::kKeyStages == 1) shared_.value_channel.release(key_count_);
    Part dq;
    start_dq(dq, count_ - 1);
    wait_for_products<0>(dq);
    shared_.key_channel.release(key_count_++);
    add_dq(before, dq, count_ - 1);
  }

  // Tells whether TMA is to store the wave's rows.
  DEVICE bool stage_gradients(const Work& work, const Rows& rows, const Gradients& sums) {
    constexpr int kParts = Shared::kGradientStages;
    const int first_row = group_row() + wave_row(), part = first_row / kQueries;
    const u32 count = (key_count_ - 1) * kParts + part, stage = shared_.query_channel.stage(query_count_ + part);
    UNROLL
    for (int i = 0; i < kParts; ++i) shared_.query_channel.wait(query_count_++);
    auto write = [&]<class Sums>(auto& tile, const Sums& gradient) {
      Operands<Mma<T, 16>, 16, Sums::kColumns> rounded;
      rounded.round([&](int r, int c) { return gradient(r, c); });
      tile.write(rounded, first_row % kQueries);
    };
    if constexpr (kMakesDk) write(shared_.queries[stage], rows.final_dk(sums.dk));
    if constexpr (kMakesDv) write(shared_.dout[stage], rows.final_dv(sums.dv));
    shared_.gradient_channel.reserve(count);
    if (lane_index() == 0) shared_.borrowed_stages[part] = stage;
    proxy_fence();
    wave_sync();
    shared_.gradient_channel.publish(count);
    return wave_uniform(Shared::can_store(work, first_row));
  }

  // Makes P and dS, and starts dV.
  DEVICE void differentiate(Step step, Step next, u32 stage, Rows& rows, Gradients& sums, Rounded& weights,
                            Rounded& ds) {
    Scores scores, dp;
    const bool careful = rows.is_careful(step);
    const Stats& stats = shared_.stats[stage];
    const AddendStep<Rows::kFoldsLse> less_lse(stats.addends, Stats::kLse, !careful);
    const AddendStep<Rows::kFoldsDelta> less_delta(stats.addends, Stats::kDelta);
    auto start_dp = [&] {
      start_product<Sum::kSet, T, kWidth>(dp, shared_.values.rows(group_row()), shared_.dout[stage].rows(), less_delta);
    };
    auto start_dv = [&] {
      rows.round(scores, weights);
      start_product<Sum::kAdd, T, kQueries>(sums.dv, weights, shared_.dout[stage].columns());
    };
    start_product<Sum::kSet, T, kDepth>(scores, keys().rows(group_row()), shared_.queries[stage].rows(), less_lse);
    if constexpr (kEarlyDp) start_dp();
    rows.begin(step, !kEarlyBias);
    if constexpr (kMakesDk) shared_.ds_channel.reserve(count_);

    wait_for_products<kEarlyDp>(scores);
    rows.weigh(scores, stats, weights, careful);
    if constexpr (kEarlyBias) rows.fetch_bias(next);
    if constexpr (kMakesDk && !kCramped && !kEarlyDp) start_dp();
    if constexpr (kMakesDv && kEarlyDv) start_dv();

    if constexpr (kMakesDk) {
      if constexpr (kCramped) {
        start_dp();
        wait_for_products<0>(dp, sums.dv, weights);
        rows.recall(scores, weights);
      } else {
        wait_for_products<kMakesDv && kEarlyDv>(dp);
      }
      rows.differentiate(dp, scores, stats);
      ds.round([&](int r, int c) { return dp(r, c); });
      ds_tile(count_).write(ds, group_row() + wave_row());
    }
    if constexpr (!kEarlyDv) start_dv();
  }

  // A wave's reads queue behind its atomics, so what a step needs is asked for before the atomics of the step before.
  DEVICE void take_queries(Rows& rows, Step step, u32 count) {
    rows.fetch_bits(step);
    shared_.query_channel.wait(count);
    rows.preload(shared_.stats[shared_.query_channel.stage(count)]);
  }

  DEVICE void publish_ds() {
    proxy_fence();
    wave_sync();
    shared_.ds_channel.publish(count_);
  }

  DEVICE void start_dq(Part& dq, u32 count) {
    shared_.ds_channel.wait(count);
    if constexpr (kPartColumns > 0)
      start_product<Sum::kSet, T, kKeys>(
          dq, ds_tile(count).columns(part_row()),
          kTail ? keys().columns(part_column(), tail_column()) : keys().columns(part_column()));
  }

  DEVICE void add_dq(Step step, const Part& dq, u32 count) {
    shared_.ds_channel.release(count);
    if constexpr (Config::kDeterministic) shared_.semaphore_channel.wait(count);
    const auto sums = Workspace<Config>(params_, first_slot_ + step.tile, step.head).dq();
    const int row = part_row() + wave_row();
    if constexpr (kTail > 0) {
      sums.add(dq.template columns<0, kDivide>(), row, part_column());
      sums.add(dq.template columns<kDivide, kTail>(), row, tail_column());
    } else if (kPartColumns > 0 && part_column() < Config::kDqColumns) {
      sums.add(dq, row, part_column());
    }
    if constexpr (Config::kDeterministic) {
      wave_sync();
      shared_.semaphore_channel.release(count);
    }
  }

  template <class... Tiles>
  static DEVICE void clear_rows_outside(Range live, int rows, Tiles&... tiles) {
    if (rarely(!live.contains(Range{0, rows}))) {
      (tiles.clear_rows_outside(live, thread_index() - kGroupThreads, 2 * kGroupThreads), ...);
      proxy_fence();
      named_sync(kBothGroupsBarrier, 2 * kGroupThreads);
    }
  }

  DEVICE auto& keys() const { return shared_.keys_of(key_count_); }
  DEVICE auto& ds_tile(u32 count) const { return shared_.ds[shared_.ds_channel.stage(count)]; }
  DEVICE int group() const { return kMakesBoth ? wave_ / kGroupWaves : kMakesDk; }
  DEVICE int group_row() const { return kMakesBoth ? group() * kGroupRows : 0; }
  DEVICE int wave_row() const { return wave_ % kGroupWaves * 16; }
  DEVICE int part_row() const { return kQueries > kGroupRows ? group() * kGroupRows : 0; }
  DEVICE int part_column() const { return kQueries > kGroupRows ? 0 : group() * kDivide; }
  DEVICE int tail_column() const { return 2 * kDivide + group() * kTail; }

  const AttentionParams& params_;
  Shared& shared_;
  const int wave_;
  u32 count_ = 0, key_count_ = 0;  // the steps, and the tiles of keys, that are done with
  u32 query_count_ = 0;            // and the stages of queries, borrowed ones too
  int first_slot_;
};

template <class Config>
struct HopperBackward {
  using Params = HopperParams;
  using Shared = BackwardBuffers<Config>;
  using Team = Roles<2, 24>;
  static constexpr int kThreads = Team::kThreads, kOccupancy = 1;

  static DEVICE void run(const Params& params, Shared& shared) {
    Team::run([&] { shared.init(params, Team::kConsumerWaves); },
              [&](int wave) {
                if (wave == kLoadingWave)
                  shared.load(params);
                else if (wave == kSchedulingWave)
                  shared.schedule(params.attention);
                else if (Config::kDeterministic)
                  shared.order_dq(params.attention, wave - 2);
                else if (Shared::kMayStage && wave == 2)
                  shared.store_gradients(params, Team::kConsumerWaves);
              },
              [&](int wave) {
                if constexpr (Config::kKeys > kGroupRows)
                  BackwardGroup<Config, true, true>(params.attention, shared, wave).consume();
                else if (wave < kGroupWaves)
                  BackwardGroup<Config, true, false>(params.attention, shared, wave).consume();
                else
                  BackwardGroup<Config, false, true>(params.attention, shared, wave).consume();
              });
  }
};

}  // namespace flash_ck
