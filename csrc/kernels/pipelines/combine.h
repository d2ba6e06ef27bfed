// Merges the results of attention over disjoint sets of keys, by their LSEs.
#pragma once

#include "arch/workarounds.h"
#include "attention/schedule.h"
#include "attention/softmax.h"

namespace flash_ck {

// A thread takes four columns of one row, in up to eight of the splits, and a few neighbours share the splits out. So
// every load is issued before the first is used, and decoding waits for memory once.
template <class Config>
struct Combine {
  using Params = CombineParams;
  using Shared = None;
  using Output = typename Config::Output;
  using Cell = Vector<float, 4>;
  static constexpr int kThreads = kHelperThreads, kOccupancy = 1;
  // Or the next decode's blocks would take the units as they come free, and lie so unevenly as to run 6% slower.
  static constexpr bool kTriggersLate = true;
  static constexpr int kMostLanes = kMaxSplits / kCombineSplits;
  static constexpr int kCells = ceil_div(Config::kValueDim, kCombineColumns);
  static_assert(sizeof(Cell) == kCombineColumns * sizeof(float));

  template <int kStride = 1, class Merge>
  static DEVICE float across_splits(float x, int lanes, Merge merge) {
    if constexpr (kStride == kMostLanes) {
      return x;
    } else {
      const float merged = reduce_lanes<2, kStride>(x, merge);
      return across_splits<2 * kStride>(kStride < lanes ? merged : x, lanes, merge);
    }
  }

  // Two splits are the commonest, and have the most rows.
  static DEVICE void run(const Params& params, Shared&) {
    const bool alike = params.keys.used && lengths_are_alike(params.keys, params.key_batch);
    const int splits = alike ? params.splits_if_alike : unhoisted(params.splits);
    if (splits > 2)
      merge<kCombineSplits>(params, splits, log2_combine_lanes(splits));
    else if (splits > 0)
      merge<2>(params, splits, 0);
  }

  template <int kLaneSplits>
  static DEVICE void merge(const Params& params, int splits, int log2_lanes) {
    const int lanes = 1 << log2_lanes, first_split = thread_index() & (lanes - 1);
    const u64 index = (u64(block_index()) * kThreads + thread_index()) >> log2_lanes;
    const u32 row = index / kCells, token = row / params.heads;
    const int column = index % kCells * 4, head = row % params.heads;
    // With offsets, the partial results are those of a batch's short sequences, max_queries rows for each.
    const bool packed = params.queries.offsets;
    const u32 entries = packed ? params.batch + 2 : params.batch;
    const int entry = min(token / params.max_queries, entries - 1), query = token % params.max_queries;

    // A thread with fewer splits, or with no row, loads some again: that is quicker than to branch round the loads.
    const float* out_partial = locate<const float>(params.out_partial, entry, head, query) + column;
    const float* lse_partial = locate<const float>(params.lse_partial, entry, head, query);
    const float* remainders =
        params.remainder_partial ? beside(lse_partial, params.lse_partial, params.remainder_partial) : lse_partial;
    const Span span = find_span(params.queries, params.batch, packed ? entry - 1 : entry);
    const bool exists =
        token / params.max_queries < entries && query < span.capacity && span.capacity <= params.max_queries;
    if (!wave_any(exists)) return;
    pdl_wait();
    pdl_trigger();
    Lse lses[kLaneSplits];
    Cell cells[kLaneSplits];
    UNROLL
    for (int i = 0; i < kLaneSplits; ++i) {
      const u32 split = min(i * lanes + first_split, splits - 1);
      lses[i] = {lse_partial[split * params.lse_partial.split], remainders[split * params.lse_partial.split]};
      cells[i] = *reinterpret_cast<const Cell*>(out_partial + split * params.out_partial.split);
    }

    float top = -kInfinity;
    UNROLL
    for (int i = 0; i < kLaneSplits; ++i) top = max_number(top, lses[i].value);
    auto largest = [&](float x) { return across_splits(x, lanes, [](float a, float b) { return max_number(a, b); }); };
    top = largest(top);

    float total = 0;
    Cell sums{};
    UNROLL
    for (int i = 0; i < kLaneSplits; ++i) {
      // A split that saw no key may hold anything.
      const bool counts = (i * lanes + first_split < splits) & (lses[i].value != -kInfinity);
      const float weight = Lse{lses[i].value, params.remainder_partial ? lses[i].remainder : 0}.over(top);
      total += counts ? weight : 0;
      UNROLL
      for (int j = 0; j < 4; ++j) sums[j] = counts ? fused(weight, cells[i][j], sums[j]) : sums[j];
    }
    auto sum = [&](float x) { return across_splits(x, lanes, [](float a, float b) { return a + b; }); };
    total = sum(total);
    UNROLL
    for (int j = 0; j < 4; ++j) sums[j] = sum(sums[j]) * (total == 0 ? 0 : fast_reciprocal(total));

    float max_logit = -kInfinity;
    if (rarely(params.max_partial != nullptr)) {
      const float* maxima = beside(lse_partial, params.lse_partial, params.max_partial);
      for (int split = first_split; split < splits; split += lanes) {
        const i64 at = split * params.lse_partial.split;
        if (lse_partial[at] != -kInfinity) max_logit = max_number(max_logit, maxima[at]);
      }
      max_logit = largest(max_logit);
    }

    if (!exists || first_split != 0) return;
    if (column == 0 && params.lse.data) {
      const Lse lse = total == 0 ? Lse{} : Lse::of(top, fast_log2(total));
      float* stored = span.token<float>(params.lse, head, query);
      *stored = lse.value;
      if (params.lse_remainder) *beside(stored, params.lse, params.lse_remainder) = lse.remainder;
      if (params.max_logits) *beside(stored, params.lse, params.max_logits) = max_logit;
    }
    Output* out = span.token<Output>(params.out, head, query);
    UNROLL
    for (int j = 0; j < 4; ++j) {
      if (column + j < Config::kValueDim) out[(column + j) * params.out.column] = from_float<Output>(sums[j]);
    }
  }
};

}  // namespace flash_ck
