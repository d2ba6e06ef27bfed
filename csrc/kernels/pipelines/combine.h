// Merges the results of attention over disjoint sets of keys, by their LSEs.
#pragma once

#include "attention/sequence.h"
#include "attention/softmax.h"

namespace flash_ck {

// A thread takes four columns of one row, in up to eight of the splits, and kSplitLanes neighbours share the splits
// out. So every load is issued before the first is used, and decoding waits for memory once.
template <class Config>
struct Combine {
  using Params = CombineParams;
  using Shared = None;
  using Output = typename Config::Output;
  using Cell = Vector<float, 4>;
  static constexpr int kThreads = 256, kOccupancy = 1;
  static constexpr int kSplitLanes = Config::kSplitLanes, kLaneSplits = 8, kCells = ceil_div(Config::kValueDim, 4);

  static DEVICE void run(const Params& params, Shared&) {
    const u64 index = (u64(block_index()) * kThreads + thread_index()) / kSplitLanes;
    const u32 row = index / kCells, token = row / params.heads;
    const int column = index % kCells * 4, head = row % params.heads;
    const int entry = token / params.max_queries, query = token % params.max_queries;
    // With offsets, the partial results are those of a batch's short sequences, max_queries rows for each.
    const bool packed = params.queries.offsets;
    const bool in_batch = entry < (packed ? params.batch + 2 : params.batch);
    const Span span = in_batch ? find_span(params.queries, params.batch, packed ? entry - 1 : entry) : Span{};
    const bool exists = query < span.capacity && span.capacity <= params.max_queries;

    Lse lses[kLaneSplits];
    Cell cells[kLaneSplits];
    UNROLL
    for (int i = 0; i < kLaneSplits; ++i) {
      const int split = i * kSplitLanes + thread_index() % kSplitLanes;
      auto partial = [&](const View& view) {
        return locate<const float>(view, entry, head, query) + split * view.split;
      };
      const bool present = exists && split < params.splits;
      if (present) lses[i].value = *partial(params.lse_partial);
      if (present && params.remainder_partial.data) lses[i].remainder = *partial(params.remainder_partial);
      cells[i] = present ? *reinterpret_cast<const Cell*>(partial(params.out_partial) + column) : Cell{};
    }
    float top = -kInfinity;
    UNROLL
    for (int i = 0; i < kLaneSplits; ++i) top = max_number(top, lses[i].value);
    top = max_lanes<kSplitLanes>(top);

    float total = 0;
    Cell sums{};
    UNROLL
    for (int i = 0; i < kLaneSplits; ++i) {
      if (lses[i].value == -kInfinity) continue;  // whatever its output holds
      const float weight = lses[i].over(top);
      total += weight;
      UNROLL
      for (int j = 0; j < 4; ++j) sums[j] = fused(weight, cells[i][j], sums[j]);
    }
    total = sum_lanes<kSplitLanes>(total);
    UNROLL
    for (int j = 0; j < 4; ++j) sums[j] = sum_lanes<kSplitLanes>(sums[j]) * (total == 0 ? 0 : fast_reciprocal(total));

    if (!exists || thread_index() % kSplitLanes != 0) return;
    if (column == 0) {
      const Lse lse = total == 0 ? Lse{} : Lse::of(top, fast_log2(total));
      *span.token<float>(params.lse, head, query) = lse.value;
      if (params.lse_remainder.data) *span.token<float>(params.lse_remainder, head, query) = lse.remainder;
    }
    Output* out = span.token<Output>(params.out, head, query);
    UNROLL
    for (int j = 0; j < 4; ++j) {
      if (column + j < Config::kValueDim) out[(column + j) * params.out.column] = from_float<Output>(sums[j]);
    }
  }
};

}  // namespace flash_ck
