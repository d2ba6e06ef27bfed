// The kernels on either side of the backward pass proper. A block takes one tile of queries of one head.
#pragma once

#include "pipelines/backward_queries.h"
#include "pipelines/progress.h"

namespace flash_ck {

template <class Config>
struct QueryTileKernel {
  using Params = AttentionParams;
  using Shared = None;
  using T = typename Config::Element;
  static constexpr int kThreads = kHelperThreads, kOccupancy = 1;

  struct Tile {
    Span queries;
    int sequence, head, first_query, slot;

    DEVICE bool exists() const { return u32(first_query) < u32(queries.capacity); }
  };

  static DEVICE Tile find(const Params& params, int index) {
    // A token's heads are neighbours in memory, so all go together unless the main kernel is to keep pace.
    const Sweeps sweeps = params.prepared.workers ? params.prepared.sweeps : Sweeps{params.heads};
    const Item item = find_item<1>(params.queries, params.batch, params.heads, sweeps, Config::kQueries, index);
    return {find_span(params.queries, params.batch, item.sequence), item.sequence, item.head,
            item.tiles ? item.tile * Config::kQueries : -1,
            first_slot(params.queries, params.batch, item.sequence, Config::kQueries) + item.tile};
  }
};

// Fills in the statistics, and clears the sums of dq. Any further blocks clear those of dk and dv, which adjoin.
template <class Config>
struct BackwardPrepare : QueryTileKernel<Config> {
  using Base = QueryTileKernel<Config>;
  static constexpr int kRowLanes = QueryStatistics<Config>::kLanes;

  static DEVICE void run(const AttentionParams& params, None&) {
    if (block_index() == 0) {
      if (params.turns && thread_index() == 0) *params.turns = 0;  // the first ticket
      reset(params.prepared, thread_index(), Base::kThreads);
      reset(params.summed, thread_index(), Base::kThreads);
    }
    if (const int further = block_index() - params.work_items; params.dk_sum.data && further >= 0)
      return clear_sums(params, u64(further) * Base::kThreads + thread_index());
    if (params.prepared.workers && block_index() >= params.prepared.first_item && !is_sparse(params.lists)) return;
    const auto tile = Base::find(params, block_index());
    if (!tile.exists()) return;
    const Workspace<Config> workspace(params, tile.slot, tile.head);

    UNROLL
    for (int first = 0; first < Config::kQueries; first += Base::kThreads / kRowLanes) {
      const int row = first + thread_index() / kRowLanes;
      if (row >= Config::kQueries) break;
      QueryStatistics<Config> query;
      query.fetch(params, tile.queries, tile.head, tile.first_query + row);
      query.commit(params, *workspace.statistics(), row);
    }

    workspace.clear_dq({0, Config::kQueries}, thread_index(), Base::kThreads);
    if (params.turns && thread_index() < kSemaphores) workspace.semaphores()[thread_index()] = 0;
  }

  static DEVICE void clear_sums(const AttentionParams& params, u64 thread) {
    const u64 rows = u64(params.keys.offsets ? 1 : params.batch) * params.keys.tokens * params.kv_heads;
    if (thread * kSummedColumns < rows * (Config::kHeadDim + Config::kValueDim))
      static_cast<Vector<float, kSummedColumns>*>(params.dk.data)[thread] = {};
  }
};

// Scales the sums and rounds them into dq. Any further blocks sum the splits of dk and dv.
template <class Config>
struct BackwardFinish : QueryTileKernel<Config> {
  using Base = QueryTileKernel<Config>;
  using T = typename Base::T;
  using Part = Fragment<Config::kBlockSize, Config::kBlockSize, 32>;
  static constexpr int kWaves = Base::kThreads / kWaveSize;

  static DEVICE void run(const AttentionParams& params, None&) {
    auto follow = [&](auto end) {
      if (params.start != kBeside) return;
      wait_for(params.summed, end(), wave_index(), kWaves);
      wait_for(params.prepared, block_index() + 1, kWaves - 1 - wave_index(), kWaves);  // there may be no keys
      block_sync();
    };
    if (const int further = block_index() - params.work_items; further >= 0) {
      follow([] { return kNoItemLeft; });
      return sum_splits(params, u64(further) * Base::kThreads + thread_index());
    }
    // After the main kernel, the last tile goes first: what was summed last may still be in the L2.
    const auto tile =
        Base::find(params, params.start == kBeside ? block_index() : params.work_items - 1 - block_index());
    if (!tile.exists()) return;
    follow([&] {
      const u32 kv_head = u32(tile.head) / (u32(params.heads) / params.kv_heads);
      const u32 splits = u32(params.summed.heads) / params.kv_heads;
      return end_of_sweep(params.keys, params.batch, params.summed, tile.sequence, (kv_head + 1) * splits - 1);
    });
    const Workspace<Config> workspace(params, tile.slot, tile.head);
    constexpr int kAcross = ceil_div(Config::kDqColumns, Part::kColumns),
                  kParts = Config::kQueries / Part::kRows * kAcross;

    UNROLL
    for (int first = 0; first < kParts; first += kWaves) {
      const int part = first + wave_index(), row = part / kAcross * Part::kRows,
                column = part % kAcross * Part::kColumns;
      if (part >= kParts) break;
      Part dq;
      dq.clear();
      workspace.dq().load(dq, row, column);
      store_dq<Config>(params, tile.queries, tile.head, tile.first_query + row, column, dq);
    }
  }

  // A thread takes a few columns of one key.
  static DEVICE void sum_splits(const AttentionParams& params, u64 cell) {
    constexpr int kCells = (Config::kHeadDim + Config::kValueDim) / kSummedColumns;
    const u32 row = cell / kCells, key = row / params.kv_heads, entry = key / params.keys.tokens;
    if (entry >= (params.keys.offsets ? 1 : params.batch)) return;
    const int head = row % params.kv_heads, token = key % params.keys.tokens, across = cell % kCells * kSummedColumns;
    auto sum = [&](const View& parts, const View& whole, int column) {
      const float* first = locate<const float>(parts, entry, head, token) + column;
      float sums[kSummedColumns] = {};
      for (int split = 0; split < params.splits; ++split) {
        const auto* part = reinterpret_cast<const Vector<float, 4>*>(first + split * parts.split);
        const Vector<float, 4> low = part[0], high = part[1];
        UNROLL
        for (int i = 0; i < 4; ++i) sums[i] += low[i], sums[4 + i] += high[i];
      }
      auto word = [&](int i) { return pack_word<T>(i, [&](int c) { return sums[c]; }); };
      auto* const cells = reinterpret_cast<Words<4>*>(locate<T>(whole, entry, head, token) + column);
      UNROLL
      for (int i = 0; i < kSummedColumns * int(sizeof(T)) / 4; i += 4)
        cells[i / 4] = Words<4>{word(i), word(i + 1), word(i + 2), word(i + 3)};
    };
    if (across < Config::kHeadDim)
      sum(params.dk, params.dk_sum, across);
    else
      sum(params.dv, params.dv_sum, across - Config::kHeadDim);
  }
};

}  // namespace flash_ck
