// The kernels on either side of the backward pass proper. A block takes one tile of queries of one head.
#pragma once

#include "attention/schedule.h"
#include "attention/score.h"
#include "attention/softmax.h"
#include "pipelines/workspace.h"

namespace flash_ck {

template <class Config>
struct QueryTileKernel {
  using Params = AttentionParams;
  using Shared = None;
  using T = typename Config::Element;
  static constexpr int kThreads = kHelperThreads, kOccupancy = 1;

  struct Tile {
    Span queries;
    int head, first_query, slot;

    DEVICE bool exists() const { return u32(first_query) < u32(queries.capacity); }
  };

  static DEVICE Tile find(const Params& params, int index) {
    const Item item = find_item<1>(params.queries, params.batch, params.heads, params.heads, Config::kQueries, index);
    return {find_span(params.queries, params.batch, item.sequence), item.head,
            item.tiles ? item.tile * Config::kQueries : -1,
            first_slot(params.queries, params.batch, item.sequence, Config::kQueries) + item.tile};
  }
};

// Fills in the statistics, and clears the sums of dq.
template <class Config>
struct BackwardPrepare : QueryTileKernel<Config> {
  using Base = QueryTileKernel<Config>;
  using T = typename Base::T;
  static constexpr int kRowLanes = 8;  // 128 bytes a load

  static DEVICE float dot(const T* out, const T* dout) {
    float sum = 0;
    UNROLL
    for (int first = 0; first < Config::kValueDim; first += 8 * kRowLanes) {
      const int column = first + thread_index() % kRowLanes * 8;
      if (column >= Config::kValueDim) break;
      const Words<4> a = *reinterpret_cast<const Words<4>*>(out + column),
                     b = *reinterpret_cast<const Words<4>*>(dout + column);
      UNROLL
      for (int i = 0; i < 8; ++i) sum = fused(element_of<T>(a, i), element_of<T>(b, i), sum);
    }
    return sum;
  }

  static DEVICE void run(const AttentionParams& params, None&) {
    if (params.turns && block_index() == 0 && thread_index() == 0) *params.turns = 0;  // the first ticket
    const auto tile = Base::find(params, block_index());
    if (!tile.exists()) return;
    const Workspace<Config> workspace(params, tile.slot, tile.head);
    const Span& span = tile.queries;

    UNROLL
    for (int first = 0; first < Config::kQueries; first += Base::kThreads / kRowLanes) {
      const int row = first + thread_index() / kRowLanes, query = tile.first_query + row;
      if (row >= Config::kQueries) break;
      float lse = kInfinity, remainder = 0, delta = 0;
      if (query < span.length) {
        const float* stored = span.token<const float>(params.lse, tile.head, query);
        lse = *stored;
        remainder = params.lse_remainder ? *beside(stored, params.lse, params.lse_remainder) : 0;
        delta =
            dot(span.token<const T>(params.out, tile.head, query), span.token<const T>(params.dout, tile.head, query));
      }
      delta = sum_lanes<kRowLanes>(delta);
      if (thread_index() % kRowLanes != 0) continue;
      if (magnitude(lse) == kInfinity)
        lse = kInfinity, delta = 0;
      else if (params.dlse.data)
        delta -= *span.token<const float>(params.dlse, tile.head, query);
      workspace.statistics()->base[row] = is_large(lse) ? lse : 0;
      workspace.statistics()->shift[row] = (is_large(lse) ? remainder : lse) * -kLog2e;
      workspace.statistics()->delta[row] = delta;
      if constexpr (Config::kFoldsStatistics) {
        const float shift = is_large(lse) || is_unusual(params.scale) ? 0 : -lse / params.scale;
        workspace.statistics()->addends[row] = Addends::of(shift, -delta);
      }
      if (params.delta.data && query < span.capacity) *span.token<float>(params.delta, tile.head, query) = delta;
    }

    for (int i = thread_index(); i < Config::kQueries * workspace.kDqColumns / 4; i += Base::kThreads)
      reinterpret_cast<Words<4>*>(workspace.dq().origin)[i] = Words<4>{};
    if (params.turns && thread_index() < kSemaphores) workspace.semaphores()[thread_index()] = 0;
  }
};

// Scales the sums and rounds them into dq.
template <class Config>
struct BackwardFinish : QueryTileKernel<Config> {
  using Base = QueryTileKernel<Config>;
  using T = typename Base::T;
  using Part = Fragment<Config::kBlockSize, Config::kBlockSize, 32>;

  static DEVICE void run(const AttentionParams& params, None&) {
    // Last tile first: what was summed last may still be in the L2.
    const auto tile = Base::find(params, params.work_items - 1 - block_index());
    if (!tile.exists()) return;
    const Workspace<Config> workspace(params, tile.slot, tile.head);
    const Span& span = tile.queries;
    constexpr int kAcross = Workspace<Config>::kDqColumns / Part::kColumns,
                  kParts = Config::kQueries / Part::kRows * kAcross;

    UNROLL
    for (int first = 0; first < kParts; first += Base::kThreads / kWaveSize) {
      const int part = first + wave_index(), row = part / kAcross * Part::kRows,
                column = part % kAcross * Part::kColumns;
      if (part >= kParts) break;
      auto query = [&](int r) { return tile.first_query + row + Part::lane_row() + Part::row_offset(r); };
      Part dq;
      workspace.dq().load(dq, row, column);
      dq.update([&](float x, int r, int) { return query(r) < span.length ? x * params.scale : 0; });
      store_rows<T>(dq, Config::kHeadDim - column, [&](int r) {
        return query(r) < span.capacity ? span.token<T>(params.dq, tile.head, query(r)) + column : nullptr;
      });
    }
  }
};

}  // namespace flash_ck
