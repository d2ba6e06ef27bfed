// How finely to cut up the forward pass's work, so that it fills the GPU.
#include <cmath>

#include "binding/plan/planners.h"

namespace flash_ck::binding {
namespace {

// As fitted on an H100. A step takes as long as if its tile had so many more rows, over the head dim: fewer warpgroups
// hide less of one another's softmax.
constexpr double kLatencyRows = 16384;
constexpr double kScoreColumnClocks = 6.9e-4;  // for one score and one column of the head
constexpr double kItemKeys = 128;              // starting an item and storing it take as long as these do
constexpr double kMergeKeys = 400;             // and so does merging the splits
constexpr double kMemoryShare = 0.92;          // of its bandwidth, that the memory reaches
constexpr double kMemoryClocks = 1750;         // that a load takes, once the memory is busy
// Of a round of blocks that stream by waves. More ask for more than the memory is quickest with, and merge later.
constexpr double kBusyShare = 0.75;
constexpr double kRaggedRounds = 2.25;  // of those blocks: four were up to a tenth slower, and one up to a third

// That a tile of so many rows takes for each key.
double key_clocks(const Tiles& solution, int rows) {
  return kScoreColumnClocks * (rows * solution.head_dim + kLatencyRows);
}

// That the memory takes for one key of every sequence and KV head; or 0, where that is not known.
double reading_clocks(const Attention& call, const Gpu& gpu) {
  const Sizes sizes = call.sizes();
  return gpu.bytes_per_clock ? sizes.batch * sizes.kv_heads * call.key_bytes() / (kMemoryShare * gpu.bytes_per_clock)
                             : 0;
}

// Those of a launch that find any keys, if its lengths are alike.
i64 live_items(const AttentionParams& params, i64 items) {
  return params.splits_if_alike ? items / params.splits * params.splits_if_alike : items;
}

bool streams_by_tma(const Tiles& solution) {
  return solution.persistent && solution.few_queries && solution.head_dim <= kNarrowHeadDim;
}

// Whether its blocks are many and small, and each has two tiles in flight, as those for an fp8 cache do.
bool streams_by_waves(const Tiles& solution) {
  return solution.few_queries && solution.resident_blocks >= 8 && solution.stages > 2;
}

}  // namespace

int choose_rows(const Attention& call, const Tiles& usual, const Gpu& gpu, int fewest_rows) {
  const Sizes sizes = call.sizes();
  const i64 keys = call.keys_of_tile(usual.queries);
  const double queries = sizes.packed_queries ? double(sizes.queries) / sizes.batch : sizes.queries;
  const bool triangular = call.params.window_right >= 0 && keys == call.longest_k();

  auto tiles_of = [&](int rows) {
    const double each = queries / (rows / usual.packed_heads);
    // The last tile of a varlen sequence is half empty, on average.
    return sizes.batch * (sizes.heads / usual.packed_heads) *
           (sizes.packed_queries && sizes.batch > 1 ? each + 0.5 : std::ceil(each));
  };
  auto cost = [&](int rows, double reading = 0) {
    const double tiles = tiles_of(rows);
    const int splits =
        call.num_splits ? call.num_splits : choose_splits(usual, std::ceil(tiles), keys, gpu.units, false);
    const double unseen = triangular ? std::clamp<double>(queries - rows / usual.packed_heads, 0, keys) / 2 : 0;
    const double longest = 1.0 * keys / splits + kItemKeys, mean = longest - unseen / splits;
    const double rounds = tiles * splits / gpu.units;
    const double walk = unseen > 0 ? std::max(longest, rounds * mean) : std::ceil(rounds) * longest;
    return std::max(walk * key_clocks(usual, rows), reading) + (splits > 1) * kMergeKeys * key_clocks(usual, rows);
  };
  const int tallest = ceil_div(usual.queries * usual.packed_heads, kGroupRows) * kGroupRows;
  int best = tallest;
  for (int rows = tallest - kGroupRows; rows >= std::max(2 * kGroupRows, usual.packed_heads); rows -= kGroupRows) {
    if (cost(rows) < 0.95 * cost(best)) best = rows;
  }
  // One round of the lowest tiles wins where the keys are few; or where memory is the limit, by sparing a merge.
  const double reading = keys * reading_clocks(call, gpu);
  if (fewest_rows == kGroupRows && usual.packed_heads <= kGroupRows && tiles_of(kGroupRows) <= gpu.units &&
      cost(kGroupRows, reading) < cost(best, reading))
    best = kGroupRows;
  return best == tallest ? 0 : best;
}

int choose_splits(const Tiles& solution, i64 tiles, i64 keys, int units, bool ragged) {
  const i64 one_round = units * solution.resident_blocks;
  if (!solution.few_queries) return std::clamp<i64>(std::min(one_round / tiles, keys / 512), 1, kMaxSplits);
  // Few queries are bound by memory, and fastest as one round of blocks, which need no combining if unsplit. But a few
  // blocks cannot draw the whole bandwidth, so where some would end late, it takes several rounds of short ones.
  const int splits = std::clamp<i64>(std::min(one_round / tiles, keys / 128), 1, kMaxSplits);
  auto in_rounds = [&](double rounds) {
    return std::clamp<i64>(std::min<i64>(rounds * one_round / tiles, keys / 512), splits, kMaxSplits);
  };
  if (streams_by_waves(solution)) {
    if (ragged) return in_rounds(kRaggedRounds);
    if (tiles <= one_round) return std::ceil(splits * kBusyShare);
  }
  const double enough = solution.resident_blocks == 1 ? 0.8 : 0.7;  // of a round, to draw it
  const bool ends_thin = tiles * splits < enough * one_round * ceil_div(tiles * splits, one_round);
  return !ragged && !ends_thin ? splits : in_rounds(solution.resident_blocks == 1 && !ends_thin ? 2 : 4);
}

// Where memory is the limit there are units to spare, and whole rounds of items are 1% quicker.
int choose_units(const Attention& call, const Tiles& solution, i64 items, int units) {
  if (!streams_by_tma(solution) || items == 0) return units;
  const i64 live = live_items(call.params, items);
  const int even = ceil_div(live, ceil_div(live, units));
  return even >= 0.9 * units ? even : units;
}

// The memory is quickest with twice the loads in flight that would just keep it busy. More cost 3%, and 15% where the
// blocks are few. With pages, one stage more timed better.
int choose_idle_stages(const Attention& call, const Tiles& solution, i64 items, const Gpu& gpu) {
  if (streams_by_waves(solution))
    return live_items(call.params, items) > kBusyShare * gpu.units * solution.resident_blocks;
  if (!streams_by_tma(solution) || items == 0 || gpu.bytes_per_clock == 0) return 0;
  // Tiles that share a KV head ask the memory once between them.
  const i64 head_tiles = call.cu_seqlens_q ? 1 : ceil_div(call.longest_q(), solution.queries);
  const double sharing = head_tiles * call.params.heads / solution.packed_heads / call.params.kv_heads;
  const double streams = std::min<i64>(live_items(call.params, items), gpu.units) / sharing;
  const double wanted = 2 * kMemoryClocks * gpu.bytes_per_clock / (streams * solution.keys * call.key_bytes());
  return std::max(solution.stages - std::max(std::round(wanted), 2.0) - bool(call.block_table), 0.0);
}

}  // namespace flash_ck::binding
