// How finely to cut up the forward pass's work, so that it fills the GPU.
#include <cmath>

#include "binding/plan/planners.h"

namespace flash_ck::binding {
namespace {

constexpr int kGroupRows = 64, kFewestRows = 2 * kGroupRows;

// As fitted on an H100. A step takes as long as if its tile had so many more rows, over the head dim: fewer warpgroups
// hide less of one another's softmax.
constexpr double kLatencyRows = 16384;
constexpr double kItemKeys = 128;   // starting an item and storing it take as long as these do
constexpr double kMergeKeys = 400;  // and so does merging the splits
constexpr double kOperationsPerClock = 3100, kMemoryShare = 0.92;  // that a unit, and the memory, reach
constexpr double kMergeShare = 0.06;                               // of a call's time

}  // namespace

int choose_rows(const Attention& call, const Tiles& usual, int units) {
  const Sizes sizes = call.sizes();
  const i64 keys = call.keys_of_tile(usual.queries);
  const double queries = sizes.packed_queries ? double(sizes.queries) / sizes.batch : sizes.queries;
  const bool triangular = call.params.window_right >= 0 && keys == call.longest_k();

  auto cost = [&](int rows) {
    const double tile_queries = rows / usual.packed_heads, tiles_each = queries / tile_queries;
    // The last tile of a varlen sequence is half empty, on average.
    const double tiles = sizes.batch * (sizes.heads / usual.packed_heads) *
                         (sizes.packed_queries && sizes.batch > 1 ? tiles_each + 0.5 : std::ceil(tiles_each));
    const int splits = call.num_splits ? call.num_splits : choose_splits(usual, std::ceil(tiles), keys, units, false);
    const double unseen = triangular ? std::clamp<double>(queries - tile_queries, 0, keys) / 2 : 0;
    const double longest = 1.0 * keys / splits + kItemKeys, mean = longest - unseen / splits;
    const double rounds = tiles * splits / units;
    const double walk = unseen > 0 ? std::max(longest, rounds * mean) : std::ceil(rounds) * longest;
    return (walk + (splits > 1) * kMergeKeys) * (rows + kLatencyRows / usual.head_dim);
  };
  const int tallest = ceil_div(usual.queries * usual.packed_heads, kGroupRows) * kGroupRows;
  int best = tallest;
  for (int rows = tallest - kGroupRows; rows >= std::max(kFewestRows, usual.packed_heads); rows -= kGroupRows) {
    if (cost(rows) < 0.95 * cost(best)) best = rows;
  }
  return best == tallest ? 0 : best;
}

int choose_splits(const Tiles& solution, i64 tiles, i64 keys, int units, bool ragged) {
  const i64 one_round = units * solution.resident_blocks;
  if (!solution.few_queries) return std::clamp<i64>(std::min(one_round / tiles, keys / 512), 1, kMaxSplits);
  // Few queries are bound by memory, and fastest as one round of blocks, which need no combining if unsplit. But a few
  // blocks cannot draw the whole bandwidth, so where some would end late, it takes several rounds of short ones.
  i64 splits = std::max<i64>(std::min(one_round / tiles, keys / 128), 1);
  const bool ends_thin = tiles * splits < 0.8 * one_round * ceil_div(tiles * splits, one_round);
  if (ragged || ends_thin) {
    const int rounds = solution.resident_blocks == 1 && !ends_thin ? 2 : 4;
    splits = std::max(splits, std::min(rounds * one_round / tiles, keys / 512));
  }
  return std::min<i64>(splits, kMaxSplits);
}

// Where memory is the limit there are units to spare, and whole rounds of items are 1% quicker.
int choose_units(const Attention& call, const Tiles& solution, i64 items, int units) {
  if (!solution.few_queries || solution.head_dim > kNarrowHeadDim || items == 0) return units;
  const AttentionParams& params = call.params;
  const i64 live = params.splits_if_alike ? items / params.splits * params.splits_if_alike : items;
  const int even = ceil_div(live, ceil_div(live, units));
  return even >= 0.9 * units ? even : units;
}

bool is_memory_bound_unsplit(const Attention& call, const Tiles& solution, const Gpu& gpu) {
  if (!solution.persistent || solution.few_queries || gpu.bytes_per_clock == 0 || call.indices) return false;
  // A row does one operation for each byte of a 16-bit key, and all of a KV head's tiles share those bytes.
  const Sizes sizes = call.sizes();
  const double multiplying = solution.queries * solution.packed_heads / kOperationsPerClock,
               reading = sizes.batch * sizes.kv_heads * call.k.itemsize / 2.0 / (kMemoryShare * gpu.bytes_per_clock);
  const bool reads_all = call.keys_of_tile(solution.queries) == call.longest_k();
  return reads_all && multiplying <= reading * (1 + kMergeShare);
}

}  // namespace flash_ck::binding
