// The backward pass on MFMA, WMMA and mma.sync. A block owns a tile of keys, with its dK and dV, and the queries stream
// through shared memory. dQ needs all of the block's keys, so dS goes through shared memory too; its parts are dealt
// to the waves and added to the workspace.
#pragma once

#include "pipelines/backward_rows.h"
#include "tile/copy.h"
#include "tile/operands.h"

namespace flash_ck {

template <class Config>
struct PortableBackward {
  using Params = AttentionParams;
  using Work = BackwardWork<Config>;
  using Step = typename Work::Step;
  using T = typename Config::Element;
  using Product = Mma<T, Config::kBlockSize>;
  using Stats = Statistics<Config>;

  static constexpr int kWaves = Config::kWaves, kThreads = kWaves * kWaveSize, kOccupancy = Config::kOccupancy;
  static constexpr int kQueries = Config::kQueries, kKeys = Config::kKeys, kStages = Config::kStages;
  static constexpr int kDepth = round_up(Config::kHeadDim, 32), kWidth = round_up(Config::kValueDim, 32);
  // Where dK and dV would not fit a wave's registers, two waves take the same keys and half of the columns each.
  static constexpr int kSharers = Config::kWavesPerKey, kWaveRows = kKeys * kSharers / kWaves;
  // The parts of dQ: as tall as they can be while each wave has one.
  static constexpr int kPartColumns = kQueries == Config::kBlockSize ? Config::kBlockSize : 32,
                       kPartsAcross = kDepth / kPartColumns;
  static constexpr int kPartsDown = kWaves >= 4 * kPartsAcross ? 4 : kWaves >= 2 * kPartsAcross ? 2 : 1;
  static constexpr int kPartRows = max(Config::kBlockSize, kQueries / kPartsDown);
  static constexpr int kParts = kQueries / kPartRows * kPartsAcross, kWaveParts = ceil_div(kParts, kWaves);
  static_assert(kWaves <= kSemaphores);

  using Scores = Fragment<Config::kBlockSize, kWaveRows, kQueries>;
  using Rows = BackwardRows<Config, Scores>;
  static constexpr Images kStreamImages = Config::kTransposedImages ? Images::kBoth : Images::kPlain;
  using QueryTile = SharedTile<Product, kQueries, kDepth, kStreamImages>;
  using GradientTile = SharedTile<Product, kQueries, kWidth, kStreamImages>;
  using KeyTile = SharedTile<Product, kKeys, kDepth>;
  using ValueTile = SharedTile<Product, kKeys, kWidth>;
  // It is not copied into, so it is swizzled only where that needs no more arithmetic than its lanes' one xor.
  using DsTile = SharedTile<Product, kKeys, kQueries, Product::kReadsTransposed ? Images::kPlain : Images::kTransposed,
                            kQueries % 64 == 0>;

  struct Stage {
    QueryTile queries;
    GradientTile dout;
    Stats stats;
  };
  struct Shared {
    Stage stages[kStages];
    DsTile ds;
    If<!Config::kKeysInRegisters, KeyTile> keys;
    If<!Config::kKeysInRegisters, ValueTile> values;
  };

  static DEVICE int part_row(int part) { return part / kPartsAcross * kPartRows; }
  static DEVICE int part_column(int part) { return part % kPartsAcross * kPartColumns; }

  // The block's keys and values as operands: a wave's own rows of both, and the columns of K for its parts of dQ.
  class ResidentInRegisters {
   public:
    DEVICE ResidentInRegisters(const TokenRows<T>& keys, const TokenRows<T>& values, int first_key, int first_row,
                               Shared&) {
      auto key = [&](int r) { return first_key + first_row + Scores::lane_row() + Scores::row_offset(r); };
      keys_.template load<Config::kHeadDim>([&](int r) { return keys(key(r)); });
      values_.template load<Config::kValueDim>([&](int r) { return values(key(r)); });
      UNROLL
      for (int i = 0; i < kWaveParts; ++i) {
        const int first_column = part_column(i * kWaves + wave_index());
        key_columns_[i].gather([&](int row, int column) {
          return keys(first_key + row)[min(first_column + column, Config::kHeadDim - 1)].bits;
        });
      }
    }
    DEVICE const auto& keys() const { return keys_; }
    DEVICE const auto& values() const { return values_; }
    DEVICE const auto& key_columns(int i, int) const { return key_columns_[i]; }

   private:
    Operands<Product, kWaveRows, kDepth> keys_;
    Operands<Product, kWaveRows, kWidth> values_;
    Operands<Product, kPartColumns, kKeys> key_columns_[kWaveParts];
  };

  class ResidentInShared {
   public:
    DEVICE ResidentInShared(const TokenRows<T>& keys, const TokenRows<T>& values, int first_key, int first_row,
                            Shared& shared)
        : shared_(shared), first_row_(first_row) {
      TileCopy<KeyTile, T, Config::kHeadDim, kThreads, Config::kAsync> key_copy;
      TileCopy<ValueTile, T, Config::kValueDim, kThreads, Config::kAsync> value_copy;
      key_copy.fetch(shared.keys, keys.template from<kKeys>(first_key));
      value_copy.fetch(shared.values, values.template from<kKeys>(first_key));
      key_copy.commit(shared.keys);
      value_copy.commit(shared.values);
    }
    DEVICE auto keys() const { return shared_.keys.rows(first_row_); }
    DEVICE auto values() const { return shared_.values.rows(first_row_); }
    DEVICE auto key_columns(int, int first_column) const { return shared_.keys.columns(first_column); }

   private:
    Shared& shared_;
    int first_row_;
  };
  using Resident = If<Config::kKeysInRegisters, ResidentInRegisters, ResidentInShared>;

  // Brings tiles of queries, with their gradients and statistics, into the stages.
  class Stream {
    static constexpr int kStatsCells = sizeof(Stats) / sizeof(Words<4>);
    static_assert(kStatsCells <= kThreads);

   public:
    DEVICE Stream(const Params& params, const Work& work) : params_(params), work_(work) {}

    DEVICE void fetch(Step step, Stage& stage) {
      if (!Config::kOnDemand && !work_.has(step)) return;
      auto rows = [&](const View& view) {
        return TokenRows<T>(view, work_.sequence.queries, step.head, work_.band.live_queries());
      };
      queries_.fetch(stage.queries, rows(params_.q).template from<kQueries>(step.first_query()));
      dout_.fetch(stage.dout, rows(params_.dout).template from<kQueries>(step.first_query()));
      const Stats* stats = Workspace<Config>(params_, work_.slot(step), step.head).statistics();
      stats_ = reinterpret_cast<const Words<4>*>(stats)[min(thread_index(), kStatsCells - 1)];
      if constexpr (Config::kAsync) async_commit();
    }

    DEVICE void commit(Stage& stage) {
      queries_.commit(stage.queries);
      dout_.commit(stage.dout);
      if (thread_index() < kStatsCells) reinterpret_cast<Words<4>*>(&stage.stats)[thread_index()] = stats_;
      if constexpr (Config::kAsync) async_wait<0>();
    }

   private:
    const Params& params_;
    const Work& work_;
    TileCopy<QueryTile, T, Config::kHeadDim, kThreads, Config::kAsync> queries_;
    TileCopy<GradientTile, T, Config::kValueDim, kThreads, Config::kAsync> dout_;
    Words<4> stats_;
  };

  static DEVICE void add_dq(const Params& params, const Work& work, Step step, const Resident& resident,
                            Shared& shared) {
    const Workspace<Config> workspace(params, work.slot(step), step.head);
    const int wave = wave_index();
    if constexpr (Config::kDeterministic) Semaphore{workspace.semaphores() + wave, work.turn(step)}.acquire();
    UNROLL
    for (int i = 0; i < kWaveParts; ++i) {
      const int part = i * kWaves + wave;
      if ((i + 1) * kWaves > kParts && part >= kParts) break;
      Fragment<Config::kBlockSize, kPartRows, kPartColumns> dq;
      dq.clear();
      multiply<Product, kKeys>(dq, shared.ds.columns(part_row(part)), resident.key_columns(i, part_column(part)));
      workspace.dq().add(dq, part_row(part), part_column(part));
    }
    if constexpr (Config::kDeterministic) Semaphore{workspace.semaphores() + wave, work.turn(step)}.release();
  }

  // Without queries, nothing waits, and no kernel has cleared the tickets' counter.
  static DEVICE u32 own_item(const Params& params, Shared& shared) {
    if (!Config::kDeterministic || params.queries.tokens == 0) return block_index();
    int& ticket = *reinterpret_cast<int*>(&shared.ds);  // the loop has a barrier before dS is first written
    if (thread_index() == 0) ticket = take_ticket(params);
    block_sync();
    return wave_uniform(ticket);
  }

  static DEVICE void run(const Params& params, Shared& shared) {
    const Work work = Work::find(params, own_item(params, shared));
    if (!work.exists()) return;
    const int first_row = wave_index() / kSharers * kWaveRows, sharer = wave_index() % kSharers;
    Rows rows(params, work, first_row);
    Fragment<Config::kBlockSize, kWaveRows, kDepth / kSharers> dk;
    Fragment<Config::kBlockSize, kWaveRows, kWidth / kSharers> dv;
    dk.clear();
    dv.clear();

    if (Step step = work.first_step(); work.has(step)) {
      auto key_rows = [&](const View& view) {
        return TokenRows<T>(view, work.sequence.keys, work.kv_head, work.band.live_keys());
      };
      const Resident resident(key_rows(params.k), key_rows(params.v), work.first_key, first_row, shared);
      // An asynchronous copy into the only stage has to wait until the stage has been read.
      constexpr bool kFetchesLate = Config::kAsync && kStages == 1, kFetchesEarly = !kFetchesLate && !Config::kOnDemand;
      // Waiting for the next tile after dQ's atomics would be waiting for them too.
      constexpr bool kCommitsEarly = kAtomicsDelayLoads && kFetchesEarly;
      Stream stream(params, work);
      if constexpr (!Config::kOnDemand) stream.fetch(step, shared.stages[0]);
      if constexpr (kCommitsEarly) stream.commit(shared.stages[0]);

      NO_UNROLL
      for (u32 index = 0; work.has(step); step = work.after(step), index = (index + 1) % kStages) {
        Stage &stage = shared.stages[index], &next = shared.stages[(index + 1) % kStages];
        if constexpr (Config::kOnDemand) stream.fetch(step, stage);
        if constexpr (!kCommitsEarly) stream.commit(stage);
        block_sync();
        if constexpr (kFetchesEarly) stream.fetch(work.after(step), next);

        rows.preload(stage.stats);
        rows.begin(step);
        Scores scores, ds;
        Operands<Product, kWaveRows, kQueries> rounded;
        scores.clear();
        multiply<Product, kDepth>(scores, resident.keys(), stage.queries.rows());
        rows.weigh(scores, stage.stats, rounded, rows.is_careful(step));
        rows.round(scores, rounded);
        multiply<Product, kQueries>(dv, rounded, stage.dout.columns(sharer * dv.kColumns));

        ds.clear();
        multiply<Product, kWidth>(ds, resident.values(), stage.dout.rows());
        rows.differentiate(ds, scores, stage.stats, sharer == 0);
        if (sharer == 0) shared.ds.store(ds, first_row);
        rounded.round([&](int r, int c) { return ds(r, c); });
        multiply<Product, kQueries>(dk, rounded, stage.queries.columns(sharer * dk.kColumns));

        block_sync();
        if constexpr (kFetchesLate) stream.fetch(work.after(step), next);
        if constexpr (kCommitsEarly) stream.commit(next);
        add_dq(params, work, step, resident, shared);
      }
    }
    rows.store_dk(dk, sharer * dk.kColumns);
    rows.store_dv(dv, sharer * dv.kColumns);
  }
};

}  // namespace flash_ck
