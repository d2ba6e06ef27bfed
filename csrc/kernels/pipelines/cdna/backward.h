// The backward pass on CDNA. A wave can issue other instructions while the matrix pipe works, so the vector work and
// the copies are cut into pieces that go between a product's instructions:
//
//   matrix pipe   | S = K Q' | dP = V dO' | dV += P dO    | dK += dS Q | dQ = dS' K |
//   beside it     | fetch    | weigh      | differentiate | store dS   | commit     |
#pragma once

#include "pipelines/backward_tiles.h"
#include "pipelines/cdna/sliced_rows.h"
#include "tile/overlap.h"

namespace flash_ck {

template <class Config>
struct CdnaBackward {
  using Params = AttentionParams;
  using Tiles = BackwardTiles<Config>;
  using Work = typename Tiles::Work;
  using Step = typename Tiles::Step;
  using Product = typename Tiles::Product;
  using Scores = typename Tiles::Scores;
  using Stage = typename Tiles::Stage;
  using Shared = typename Tiles::Shared;
  using Rows = SlicedRows<Config, Scores>;

  static constexpr int kThreads = Tiles::kThreads, kOccupancy = Config::kOccupancy, kStages = Config::kStages;
  static constexpr int kWaveRows = Tiles::kWaveRows, kQueries = Config::kQueries;
  static constexpr int kAhead = Config::kWaves == 8 ? 2 : kReadsAhead;
  static_assert(Tiles::kSharers == 1 && Tiles::kWaveParts == 1);

  using Dk = Fragment<Config::kBlockSize, kWaveRows, Tiles::kDepth>;
  using Dv = Fragment<Config::kBlockSize, kWaveRows, Tiles::kWidth>;

  // A wave's part of dQ, on its way to the workspace.
  class Dq {
   public:
    typename Tiles::DqPart part;

    DEVICE Dq(const Params& params, const Work& work, Step first) : params_(params), work_(work), step_(first) {
      part.clear();  // the first step has no step before it, and adds zeros to its own tile
    }

    DEVICE int row() const { return Tiles::part_row(u32(wave_) % Tiles::kParts); }
    DEVICE int column() const { return Tiles::part_column(wave_); }

    // Other blocks wait for a deterministic addition, so that one is not put off.
    DEVICE void finished(Step step) {
      step_ = step;
      if (!Config::kDeterministic || !exists()) return;
      const Semaphore semaphore{workspace().semaphores() + wave_, work_.turn(params_.lists, step)};
      semaphore.acquire();
      workspace().dq().add(part, row(), column());
      semaphore.release();
    }
    template <class Gap>
    DEVICE void add_in(Gap gap) const {
      gap.template share<Tiles::DqPart::kLaneRows * Tiles::DqPart::kLaneColumns>([&](int i) {
        if (!Config::kDeterministic && exists()) workspace().dq().add(part, row(), column(), i);
      });
    }
    DEVICE void add() const {
      if (!Config::kDeterministic && exists()) workspace().dq().add(part, row(), column());
    }

   private:
    // At some head dims, waves are left over. They go through the motions for the barrier's sake.
    DEVICE bool exists() const { return Tiles::kParts == Config::kWaves || wave_ < Tiles::kParts; }
    DEVICE Workspace<Config> workspace() const { return {params_, work_.slot(step_), step_.head}; }

    const Params& params_;
    const Work& work_;
    Step step_;
    int wave_ = wave_index();
  };

  static DEVICE void attend(const Params& params, const Work& work, Step step, Rows& rows, Dk& dk, Dv& dv,
                            Shared& shared) {
    const int first_row = wave_index() * kWaveRows;
    const typename Tiles::Resident resident(Tiles::key_rows(params.k, work), Tiles::key_rows(params.v, work),
                                            work.first_key, first_row, shared);
    typename Tiles::Stream stream(params, work);
    rows.fetch_bits(step);
    stream.fetch(step, shared.stages[0]);
    stream.commit(shared.stages[0]);
    block_sync();

    OverlappedProduct<Product, Tiles::kDepth, Scores, kAhead> to_s;
    OverlappedProduct<Product, Tiles::kWidth, Scores, kAhead> to_dp;
    OverlappedProduct<Product, kQueries, Dv, kAhead> to_dv;
    OverlappedProduct<Product, kQueries, Dk, kAhead> to_dk;
    OverlappedProduct<Product, Config::kKeys, typename Tiles::DqPart, kAhead> to_dq;
    to_s.start(resident.keys(), shared.stages[0].queries.rows());
    Dq dq(params, work, step);
    u32 index = 0;
    NO_UNROLL
    do {
      Stage &stage = shared.stages[index], &next = shared.stages[(index + 1) % kStages];
      const Step after = work.steps.after(params.lists, step);
      rows.begin(step);
      Scores scores, dp;
      scores.clear();
      to_s.finish(scores, resident.keys(), stage.queries.rows(), [&](auto gap) {
        gap.first([&] { stream.fetch(after, next); });
        dq.add_in(gap);
        gap.reads_ended([&] {
          rows.preload(stage.stats);
          to_dp.start(resident.values(), stage.dout.rows());
        });
      });
      rows.to_logits(scores, stage.stats);
      rows.fetch_bits(after);

      typename Rows::Rounded weights, ds;
      dp.clear();
      to_dp.finish(dp, resident.values(), stage.dout.rows(), [&](auto gap) {
        gap.template share<Rows::kSlices>([&](int slice) { rows.weigh(scores, stage.stats, weights, slice); });
        gap.reads_ended([&] { to_dv.start(weights, stage.dout.columns()); });
      });

      to_dv.finish(dv, weights, stage.dout.columns(), [&](auto gap) {
        gap.template share<Rows::kSlices>([&](int slice) { rows.differentiate(dp, stage.stats, ds, slice); });
        gap.reads_ended([&] { to_dk.start(ds, stage.queries.columns()); });
      });
      rows.finish(dp);

      to_dk.finish(dk, ds, stage.queries.columns(), [&](auto gap) {
        gap.template share_early<Tiles::DsTile::template parts<Scores>()>([&](int part) {
          shared.ds.template store_part<Scores>(part, first_row, [&](int r, int c) { return ds.pair(r, c); });
        });
        gap.reads_ended([&] {
          if constexpr (kStages > 1) stream.commit(next);
          block_sync();
          to_dq.start(shared.ds.columns(dq.row()), resident.key_columns(0, dq.column()));
        });
      });

      dq.part.clear();
      to_dq.finish(dq.part, shared.ds.columns(dq.row()), resident.key_columns(0, dq.column()), [&](auto gap) {
        if constexpr (kStages == 1) gap.first([&] { stream.commit(next); });
        gap.reads_ended([&] {
          block_sync();
          to_s.start(resident.keys(), next.queries.rows());
        });
      });
      dq.finished(step);
      step = after, index = (index + 1) % kStages;
    } while (work.steps.has(step));
    dq.add();
  }

  static DEVICE void run(const Params& params, Shared& shared) {
    const Work work = Work::find(params, Tiles::own_item(params, shared));
    if (!work.exists()) return;
    Rows rows(params, work, wave_index() * kWaveRows);
    Dk dk;
    Dv dv;
    dk.clear();
    dv.clear();
    if (const Step first = work.steps.first(params.lists); work.steps.has(first))
      attend(params, work, first, rows, dk, dv, shared);
    rows.store_dk(dk);
    rows.store_dv(dv);
  }
};

}  // namespace flash_ck
