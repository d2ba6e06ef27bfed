// Prepares the backward pass's later tiles on a few multiprocessors, while the main kernel has the rest. The whole GPU
// would wait for memory, of which a few of them each draw several times their share.
#pragma once

#include "pipelines/backward_ends.h"

namespace flash_ck {

// A wave takes whole tiles, so that none waits while another finds its tile or reports it.
template <class Config>
struct PrepareAhead {
  using Params = AttentionParams;
  using Shared = None;
  using Product = OutputProduct<Config>;
  static constexpr int kThreads = kPreparingWaves * kWaveSize, kOccupancy = 1;
  static constexpr int kLanes = Product::kLanes, kInFlight = 256 / sizeof(Product);  // of a lane's 128 registers, 64

  static DEVICE void run(const Params& params, Shared&) {
    const int worker = block_index() * kPreparingWaves + wave_index();
    const u32 items = is_sparse(params.lists) ? 0 : params.work_items;
    NO_UNROLL
    for (u32 item = params.prepared.first_item + worker;; item += params.prepared.workers) {
      wave_sync();
      if (lane_index() == 0) report(params.prepared, worker, item < items ? item : kNoItemLeft);
      if (item >= items) return;
      if (const auto tile = QueryTileKernel<Config>::find(params, item); tile.exists()) {
        NO_UNROLL
        for (int first_row = 0; first_row < Config::kQueries; first_row += kWaveSize) prepare(params, tile, first_row);
      }
    }
  }

  // A row for each lane. Neighbours multiply their rows together, one after another.
  static DEVICE void prepare(const Params& params, const typename QueryTileKernel<Config>::Tile& tile, int first_row) {
    const Workspace<Config> workspace(params, tile.slot, tile.head);
    const int row = first_row + lane_index(), query = tile.first_query + row, own = lane_index() % kLanes;
    QueryLse<Config> lse;
    lse.fetch(params, tile.queries, tile.head, query);
    float own_product = 0;
    UNROLL
    for (int first = 0; first < kLanes; first += kInFlight) {
      Product products[kInFlight];
      const int count = min(kInFlight, kLanes - first);
      UNROLL
      for (int i = 0; i < count; ++i) products[i].fetch(params, tile.queries, tile.head, query - own + first + i);
      const int cleared = first_row + first * (kWaveSize / kLanes);
      workspace.clear_dq({cleared, cleared + count * (kWaveSize / kLanes)}, lane_index(), kWaveSize);
      UNROLL
      for (int i = 0; i < count; ++i) {
        if (const float product = products[i].sum(); first + i == own) own_product = product;
      }
    }
    lse.commit(params, own_product, *workspace.statistics(), row);
  }
};

}  // namespace flash_ck
