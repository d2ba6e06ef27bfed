#include "binding/plan/backward_cost.h"

#include <cmath>
#include <numeric>

namespace flash_ck::binding {
namespace {

// Costs, in steps of the main loop, as fitted on an H100 and an H200.
constexpr double kItemSteps = 2.5;    // loading a tile of keys, and storing its gradients
constexpr double kPartialSteps = 4;   // writing those in fp32 instead, and reading them again
constexpr double kUnevenLoss = 0.05;  // of the longest item, since unequal ones never end quite together
constexpr double kTailLoss = 0.15;    // of what the last sweep's longest item outlasts the rest of that sweep by
constexpr double kMissLoss = 0.08;    // of the time, whenever the heads in flight double past what the L2 holds

// In the clocks of an H100's multiprocessor. A pair of them writes 32 bytes in one, whichever kernels they run.
constexpr double kScoreClocks = 0.075, kScoreColumnClocks = 0.0024;  // for tiles of 128 keys
constexpr double kPreparedBytes = 13.4, kFinishedBytes = 18;         // of dq's sums
constexpr double kTileLatency = 45e3;                                // until the first that is prepared ahead is ready
constexpr double kDenseShare = 0.7;  // of its tiles that a mask must show, or the main kernel would outrun those

constexpr int kMaxBackwardSplits = 64;
constexpr i64 kPartialBytes = 32 << 20;  // the splits may always write this much between them

// How many fp32 copies of dk and dv there is room for, if the pass is to take little more than FlashAttention-2's,
// which has a 16-bit dk and dv for each query head and an fp32 dq.
i64 room_for_copies(const Attention& call, const Tiles& tiles) {
  constexpr i64 kAnyCallBytes = 4 << 20;
  const Sizes sizes = call.sizes();
  const i64 dq_sums = 4 * (sizes.packed_queries ? 1 : sizes.batch) * sizes.queries * sizes.heads * call.q.size(-1);
  const i64 spare = std::max(tiles.whole ? dq_sums : dq_sums / 20, kAnyCallBytes);
  return std::max(sizes.heads / sizes.kv_heads / 2, spare / copy_bytes(call));
}

// Where it has no room for a copy for each split, they all add to one.
bool can_share_a_copy(const Tiles& tiles) { return tiles.persistent && !tiles.deterministic; }

// The queries that a tile of keys meets, in sequences of so many: at the most, and on average.
struct Reach {
  double most, mean;

  Reach(const Attention& call, const Tiles& tiles, double longest, double typical) : most(longest), mean(typical) {
    const AttentionParams& params = call.params;
    if (params.window_left >= 0 && params.window_right >= 0) {
      most = std::min<double>(most, 1.0 * params.window_left + params.window_right + tiles.keys);
      mean = std::min(mean, most);
    } else if (params.window_right >= 0) {
      mean -= std::min<double>(mean, call.longest_k() - std::min<i64>(call.longest_k(), tiles.keys)) / 2;
    }
  }
};

double typical_queries(const Sizes& sizes) { return 1.0 * sizes.queries / (sizes.packed_queries ? sizes.batch : 1); }

}  // namespace

i64 key_rows(const Sizes& sizes) { return (sizes.packed_keys ? 1 : sizes.batch) * sizes.keys * sizes.kv_heads; }
i64 copy_bytes(const Attention& call) {
  return std::max<i64>(4 * key_rows(call.sizes()) * (call.k.size(-1) + call.v.size(-1)), 1);
}

Sharing choose_sharing(const Attention& call, const Tiles& tiles, const Gpu& gpu) {
  const Sizes sizes = call.sizes();
  // A block streams q and dout, and adds to fp32 dq. Half of the L2 for those timed best, unless the order is fixed.
  const i64 query_bytes = 6 * call.q.size(-1) + 2 * call.v.size(-1);
  const int usual_sweep = heads_per_sweep(call, gpu, call.longest_q() * query_bytes * (tiles.deterministic ? 1 : 2), 1,
                                          tiles.deterministic);
  if (call.k.empty()) return {1, {usual_sweep}, 1};

  const i64 group = sizes.heads / sizes.kv_heads, units = gpu.units * tiles.resident_blocks;
  const double items = std::max<i64>(tiles.key_tiles(sizes), 1), head_items = items / (sizes.batch * sizes.kv_heads);
  const Reach reach(call, tiles, call.longest_q(), typical_queries(sizes));
  const bool even = reach.mean >= reach.most;
  const double head_steps = std::ceil(reach.most / tiles.queries), steps = group * head_steps,
               mean_steps = steps * std::min(reach.mean / reach.most, 1.0);

  // Unequal items drift apart, and so are in all of their heads at once.
  auto cost = [&](int splits, i64 sweep) {
    const i64 by_heads = std::gcd<i64>(splits, group), heads = sizes.batch * sizes.kv_heads * splits;
    const double more = kItemSteps + (splits > 1) * kPartialSteps,
                 longest = group / by_heads * std::ceil(head_steps * by_heads / splits) + more;
    if (even) return std::ceil(items * splits / units) * longest;
    const double head_time = head_items * (mean_steps / splits + more) / units;
    const double tail = std::max(longest - head_time * ((heads - 1) % sweep + 1), 0.0);
    const double in_flight = std::min<double>(heads, std::max<double>(sweep, units / head_items)) * group / splits;
    const double misses =
        std::max(std::log2(in_flight * typical_queries(sizes) * query_bytes / 1.1 / gpu.l2_bytes), 0.0);
    const bool shares_queries = reach.most == call.longest_q();
    return (std::max(longest, heads * head_time + kTailLoss * tail) + kUnevenLoss * longest) *
           (1 + shares_queries * kMissLoss * misses);
  };
  // Wider sweeps, all of a width, shorten the tail.
  auto best_sweep = [&](int splits) {
    const i64 heads = sizes.batch * sizes.kv_heads * splits;
    i64 best = usual_sweep;
    for (i64 most = usual_sweep; !even && !sizes.packed_keys && most <= i64{4} * usual_sweep; most *= 2) {
      const i64 sweep = ceil_div(ceil_div(heads, ceil_div(heads, most)), gpu.xcds) * gpu.xcds;
      if (cost(splits, sweep) < 0.985 * cost(splits, best)) best = sweep;
    }
    return int(std::min<i64>(best, 1 << 30));
  };

  const i64 copies = room_for_copies(call, tiles);
  const i64 room =
      copies > 0 && can_share_a_copy(tiles) ? std::max({copies, group, kPartialBytes / copy_bytes(call)}) : copies;
  // The turns of a deterministic pass, and a mask's lists, are of whole heads.
  const bool by_queries = tiles.whole || !(tiles.deterministic || tiles.listing);
  Sharing best{1, {best_sweep(1)}};
  double least = cost(1, best.sweeps.heads);
  for (int splits = 2; splits <= std::min<double>({steps, 1.0 * room, kMaxBackwardSplits}); ++splits) {
    if (group % splits != 0 && !(by_queries && (even || splits % group == 0))) continue;
    const int sweep = best_sweep(splits);
    if (const double time = cost(splits, sweep); time < 0.96 * least) best = {splits, {sweep}}, least = time;
  }
  // A deterministic pass needs wide sweeps, since a head's tiles wait for one another.
  if (!tiles.deterministic)
    best.sweeps = narrowed(call, gpu, sizes.batch * sizes.kv_heads * best.splits, std::ceil(head_items), best.splits,
                           best.sweeps.heads, units / 2);
  best.copies = best.splits > copies ? 1 : best.splits;
  return best;
}

std::optional<Overlap> choose_overlap(const Attention& call, const Tiles& tiles, const Sharing& sharing,
                                      const Gpu& gpu) {
  // Its work must be known, and go in the same order as theirs. Waiting blocks would fill any units that it leaves.
  if (call.seqused_q || call.seqused_k || call.params.batch_first || gpu.spare_units > 0 || call.k.empty()) return {};
  const Sizes sizes = call.sizes();
  const double query_tiles = tiles.query_tiles(sizes), items = tiles.key_tiles(sizes) * sharing.splits;
  const double columns = (call.q.size(-1) + call.v.size(-1)) / 2.0;
  const double step = tiles.queries * 128 * (kScoreClocks + kScoreColumnClocks * columns);
  auto main_clocks = [&](double queries) {
    const double steps = Reach(call, tiles, queries, queries).mean / tiles.queries * sizes.heads / sizes.kv_heads;
    return items * (steps / sharing.splits + kItemSteps) * step;
  };
  const double bytes = tiles.backward_workspaces(sizes)[1], preparing = bytes / kPreparedBytes,
               finishing = bytes / kFinishedBytes;
  // Each is to take about half of the time. With unequal lengths, the error is on the side that costs less: units that
  // prepare come back, and the tiles that are left are finished by all.
  const double typical = typical_queries(sizes), shortest = main_clocks(typical) + preparing + finishing,
               longest = main_clocks(call.longest_q()) + preparing + finishing;
  const i64 widest_sweep = (sizes.packed_keys ? 1 : sizes.batch) * sizes.kv_heads * sharing.splits;
  const double sweep_items = std::min<i64>(sharing.sweeps.heads, widest_sweep) * ceil_div(call.longest_k(), tiles.keys);
  const double first = std::ceil(gpu.units / sweep_items) * sweep_items / items + kTileLatency * gpu.units / shortest;
  const double dense_count = kDenseShare * Reach(call, tiles, typical, typical).mean / tiles.queries;
  const Overlap overlap{int(std::ceil(2 * gpu.units * preparing / shortest)),
                        int(std::round(1.2 * gpu.units * finishing / longest)), int(std::ceil(first * query_tiles)),
                        int(std::ceil(dense_count))};
  // Split items are long, and end less evenly where some blocks join late: that cost 5% where 2% was to be gained.
  const bool too_little = sharing.splits > 1 && preparing + finishing < 0.05 * shortest;
  if (too_little || first > 0.5 || overlap.preparing_units > gpu.units / 2) return {};
  return overlap;
}

}  // namespace flash_ck::binding
