// The backward pass on MFMA, WMMA and mma.sync: one product after another, with the vector work between them.
#pragma once

#include "pipelines/backward_rows.h"
#include "pipelines/backward_tiles.h"
#include "tile/operands.h"

namespace flash_ck {

template <class Config>
struct PortableBackward {
  using Params = AttentionParams;
  using Tiles = BackwardTiles<Config>;
  using Work = typename Tiles::Work;
  using Step = typename Tiles::Step;
  using Product = typename Tiles::Product;
  using QueryProduct = MmaOver<typename Config::Factor, Config::kBlockSize, Config::kQueries>;
  using Scores = typename Tiles::Scores;
  using Stage = typename Tiles::Stage;
  using Shared = typename Tiles::Shared;
  using Resident = typename Tiles::Resident;
  using Rows = BackwardRows<Config, Scores, /*kMayAdd=*/false, /*kShort=*/Config::kWhole>;

  static constexpr int kWaves = Config::kWaves, kThreads = Tiles::kThreads, kOccupancy = Config::kOccupancy;
  static constexpr int kQueries = Config::kQueries, kKeys = Config::kKeys, kStages = Config::kStages;
  static constexpr int kDepth = Tiles::kDepth, kWidth = Tiles::kWidth;
  static constexpr int kSharers = Tiles::kSharers, kSlices = Tiles::kSlices, kWaveRows = Tiles::kWaveRows;
  // A bias in blocks is loaded a step early where the steps are too few to hide it.
  static constexpr bool kEarlyBias = Config::kBlockedBias && Config::kWhole;
  static constexpr bool kSpreadsDq = Config::kSpreadsDq && !Config::kDeterministic;

  // Calls `each(i, part)` for the wave's parts of dQ.
  template <class Each>
  static DEVICE void for_each_part(Each each) {
    const int wave = wave_index();
    UNROLL
    for (int i = 0; i < Tiles::kWaveParts; ++i) {
      const int part = i * kWaves + wave;
      if ((i + 1) * kWaves > Tiles::kParts && part >= Tiles::kParts) break;
      each(i, part);
    }
  }

  static DEVICE bool is_padding(int part) {
    return kDepth > Config::kDqColumns && Tiles::part_column(part) >= Config::kDqColumns;
  }

  static DEVICE void multiply_dq(typename Tiles::DqPart& dq, int i, int part, const Resident& resident,
                                 Shared& shared) {
    multiply<Product, kKeys>(dq, shared.ds.columns(Tiles::part_row(part)),
                             resident.key_columns(i, Tiles::part_column(part)));
  }

  static DEVICE void add_dq(const Params& params, const Work& work, Step step, const Resident& resident,
                            Shared& shared) {
    const Workspace<Config> workspace(params, work.slot(step), step.head);
    const Semaphore semaphore{workspace.semaphores() + wave_index(),
                              Config::kDeterministic ? work.turn(params.lists, step) : 0};
    if constexpr (Config::kDeterministic) semaphore.acquire();
    for_each_part([&](int i, int part) {
      if (is_padding(part)) return;
      typename Tiles::DqPart dq;
      dq.clear();
      multiply_dq(dq, i, part, resident, shared);
      workspace.dq().add(dq, Tiles::part_row(part), Tiles::part_column(part));
    });
    if constexpr (Config::kDeterministic) semaphore.release();
  }

  // The products that follow a step's dQ, in order. The last two are the next step's.
  enum Turn { kDv, kDk, kScores, kDp, kTurns };

  // A wave's part of dQ, which is added to the workspace a few pieces at a time during those. All at once, the
  // additions would hold up the reads of shared memory that queue behind them.
  class SpreadDq {
    using Part = typename Tiles::DqPart;
    static constexpr int kPieces = Part::kLaneRows * Part::kLaneColumns / kAtomicWidth / kTurns;  // in a turn

   public:
    // The first step has none before it, and adds zeros to its own tile.
    DEVICE SpreadDq(const Params& params, const Work& work, Step first) : params_(params), work_(work) {
      if constexpr (kSpreadsDq) begin(first);
    }

    DEVICE void make(Step step, const Resident& resident, Shared& shared) {
      begin(step);
      if (exists()) multiply_dq(part_, 0, wave_, resident, shared);
    }

    DEVICE auto during(Turn turn) const {
      if constexpr (kSpreadsDq)
        return [this, turn](int lap, int laps) { add(turn, lap, laps); };
      else
        return Idle{};
    }

    DEVICE void finish() const {
      add(kScores, 0, 1);
      add(kDp, 0, 1);
    }

   private:
    DEVICE bool exists() const { return (Tiles::kParts == kWaves || wave_ < Tiles::kParts) && !is_padding(wave_); }

    DEVICE void begin(Step step) {
      static_assert(Tiles::kWaveParts == 1 && kSlices == kSharers);
      wave_ = wave_index();  // anew, or the loop would spill
      sums_ = Workspace<Config>(params_, work_.slot(step), step.head).dq();
      part_.clear();
    }

    DEVICE void add(Turn turn, int lap, int laps) const {
      UNROLL
      for (int i = 0; i < kPieces; ++i) {
        if (i * laps / kPieces == lap && exists())
          sums_.add(part_, Tiles::part_row(wave_), Tiles::part_column(wave_), turn * kPieces + i);
      }
    }

    const Params& params_;
    const Work& work_;
    int wave_;
    BlockedSums<Config::kBlockSize, Config::kDqColumns> sums_;
    Part part_;
  };

  // Takes a tile of keys through its steps. `use_ds(step, resident)` finds each step's dS in shared memory, and that is
  // all that comes of it with kOnlyDs. With kSpreadsDq, a SpreadDq does instead.
  template <bool kOnlyDs = false, class UseDs>
  static DEVICE void attend(const Params& params, const Work& work, Shared& shared, UseDs use_ds) {
    // Waves that make scores lie side by side, and so on different schedulers.
    constexpr u32 kKeyGroups = kWaves / kSharers;
    const int first_row = (kSharers == 1 ? wave_index() : wave_index() % kKeyGroups) * kWaveRows,
              sharer = kSharers == 1 ? 0 : wave_index() / kKeyGroups;
    const int first_column = sharer % kSlices * Scores::kColumns;
    const bool owns_scores = sharer < kSlices;
    Rows rows(params, work, work.steps, first_row, first_column);
    Fragment<Config::kBlockSize, kWaveRows, kDepth / kSharers> dk;
    Fragment<Config::kBlockSize, kWaveRows, kWidth / kSharers> dv;
    dk.clear();
    dv.clear();

    if (Step step = work.steps.first(params.lists); work.steps.has(step)) {
      rows.fetch_bits(step);
      if constexpr (kEarlyBias) rows.fetch_bias(step);
      const Resident resident(Tiles::key_rows(params.k, work), Tiles::key_rows(params.v, work), work.first_key,
                              first_row, shared);
      // An asynchronous copy into the only stage has to wait until the stage has been read.
      constexpr bool kFetchesLate = Config::kAsync && kStages == 1, kFetchesEarly = !kFetchesLate && !Config::kOnDemand;
      // Waiting for the next tile after dQ's atomics would be waiting for them too.
      constexpr bool kCommitsEarly = kAtomicsDelayLoads && kFetchesEarly;
      typename Tiles::Stream stream(params, work);
      if constexpr (!Config::kOnDemand) stream.fetch(step, shared.stages[0]);
      if constexpr (kCommitsEarly) stream.commit(shared.stages[0]);

      SpreadDq dq(params, work, step);

      NO_UNROLL
      for (u32 index = 0; work.steps.has(step); index = (index + 1) % kStages) {
        const Step after = work.steps.after(params.lists, step);
        Stage &stage = shared.stages[index], &next = shared.stages[(index + 1) % kStages];
        if constexpr (Config::kOnDemand) stream.fetch(step, stage);
        if constexpr (!kCommitsEarly) stream.commit(stage);
        block_sync();
        if constexpr (kFetchesEarly && !kSpreadsDq) stream.fetch(after, next);

        auto add_to = [&](Turn turn, auto& sums, const auto& by_query, const auto& tile) {
          if constexpr (!kOnlyDs)
            multiply<QueryProduct, kQueries>(
                sums, by_query, tile.template columns<QueryProduct>(sharer * sums.kColumns), dq.during(turn));
        };
        if (kSlices == 1 || owns_scores) {
          rows.preload(stage.stats);
          rows.begin(step, !kEarlyBias);
          Scores scores, ds;
          Operands<QueryProduct, kWaveRows, Scores::kColumns> rounded;
          scores.clear();
          multiply<Product, kDepth>(scores, resident.keys(), stage.queries.rows(first_column), dq.during(kScores));
          rows.weigh(scores, stage.stats, rounded, rows.is_careful(step));
          if constexpr (kEarlyBias) rows.fetch_bias(work.steps.has(after) ? after : step);
          rows.round(scores, rounded);
          if constexpr (kSlices == 1)
            add_to(kDv, dv, rounded, stage.dout);
          else
            shared.weights.template store<Scores>(rounded, first_row, first_column);

          ds.clear();
          multiply<Product, kWidth>(ds, resident.values(), stage.dout.rows(first_column), dq.during(kDp));
          if constexpr (kFetchesEarly && kSpreadsDq) stream.fetch(after, next);  // in the one gap between its atomics
          rows.differentiate(ds, scores, stage.stats, !kOnlyDs && owns_scores);
          if (owns_scores) shared.ds.template store<Scores>(ds, first_row, first_column);
          if constexpr (kSlices == 1) {
            rounded.round([&](int r, int c) { return ds(r, c); });
            add_to(kDk, dk, rounded, stage.queries);
          }
        }

        rows.fetch_bits(after);
        block_sync();
        if constexpr (kSpreadsDq) dq.make(step, resident, shared);
        if constexpr (kSlices > 1) {
          add_to(kDv, dv, shared.weights.rows(first_row), stage.dout);
          add_to(kDk, dk, shared.ds.rows(first_row), stage.queries);
          if constexpr (kStages == 1) block_sync();
        }
        if constexpr (kFetchesLate) stream.fetch(after, next);
        if constexpr (kCommitsEarly) stream.commit(next);
        if constexpr (!kSpreadsDq) use_ds(step, resident);
        step = after;
      }
      if constexpr (kSpreadsDq) dq.finish();
    }
    if constexpr (kOnlyDs) return;
    rows.store_dk(dk, sharer * dk.kColumns);
    rows.store_dv(dv, sharer * dv.kColumns);
  }

  static DEVICE void run(const Params& params, Shared& shared) {
    const Work work = Work::find(params, Tiles::own_item(params, shared));
    if (!work.exists()) return;
    attend(params, work, shared,
           [&](Step step, const Resident& resident) { add_dq(params, work, step, resident, shared); });
  }
};

}  // namespace flash_ck
