// Plans the backward pass.
#include <cmath>
#include <numeric>
#include <utility>

#include "binding/plan/planners.h"

namespace flash_ck::binding {
namespace {

// Costs, in steps of the main loop, as fitted on an H200.
constexpr double kItemSteps = 2.5;   // loading a tile of keys, and storing its gradients
constexpr double kPartialSteps = 4;  // writing those in fp32 instead, and reading them again
constexpr double kUnevenLoss = 0.2;  // of the longest item, since unequal ones drift apart and miss in the L2

constexpr int kMaxBackwardSplits = 64;
constexpr i64 kPartialBytes = 32 << 20;  // the splits may always write this much between them

i64 key_rows(const Sizes& sizes) { return (sizes.packed_keys ? 1 : sizes.batch) * sizes.keys * sizes.kv_heads; }
i64 copy_bytes(const Attention& call) {
  return std::max<i64>(4 * key_rows(call.sizes()) * (call.k.size(-1) + call.v.size(-1)), 1);
}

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

// A block sums dk and dv over a KV head's query heads and over their queries. Where that leaves too few blocks, or one
// that ends long after the rest, several share that work out: by heads as far as they divide, and then by queries.
int choose_splits(const Attention& call, const Tiles& tiles, const Gpu& gpu) {
  const Sizes sizes = call.sizes();
  const AttentionParams& params = call.params;
  const i64 group = sizes.heads / sizes.kv_heads, units = gpu.units * tiles.resident_blocks;
  const double items = std::max<i64>(tiles.key_tiles(sizes), 1);

  // The steps of the longest item, and of the mean one.
  double most = call.longest_q(), mean = sizes.packed_queries ? double(sizes.queries) / sizes.batch : most;
  if (params.window_left >= 0 && params.window_right >= 0) {
    most = std::min<double>(most, 1.0 * params.window_left + params.window_right + tiles.keys);
    mean = std::min(mean, most);
  } else if (params.window_right >= 0) {
    mean -= std::min<double>(mean, call.longest_k() - std::min<i64>(call.longest_k(), tiles.keys)) / 2;
  }
  const bool even = mean >= most;
  const double head_steps = std::ceil(most / tiles.queries), steps = group * head_steps,
               mean_steps = steps * std::min(mean / most, 1.0);

  auto cost = [&](int splits) {
    const i64 by_heads = std::gcd<i64>(splits, group);
    const double more = kItemSteps + (splits > 1) * kPartialSteps,
                 longest = group / by_heads * std::ceil(head_steps * by_heads / splits) + more;
    if (even) return std::ceil(items * splits / units) * longest;
    return std::max(longest, items * (mean_steps + splits * more) / units) + kUnevenLoss * longest;
  };
  i64 room = room_for_copies(call, tiles);
  if (room > 0 && can_share_a_copy(tiles)) room = std::max({room, group, kPartialBytes / copy_bytes(call)});
  // The turns of a deterministic pass, and a mask's lists, are of whole heads.
  const bool by_queries = tiles.whole || !(tiles.deterministic || tiles.listing);
  int best = 1;
  for (int splits = 2; splits <= std::min<double>({steps, 1.0 * room, kMaxBackwardSplits}); ++splits) {
    if ((by_queries || group % splits == 0) && cost(splits) < 0.95 * cost(best)) best = splits;
  }
  return best;
}

// Points dk and dv at fp32 partial results, and gives the blocks that sum those.
i64 split(Supplier& supplier, const Attention& call, int splits, int copies) {
  const Sizes sizes = call.sizes();
  AttentionParams& params = call.params;
  const i64 rows = key_rows(sizes);
  const i64 key_columns = call.k.size(-1), value_columns = call.v.size(-1);
  float* const dk = static_cast<float*>(supplier.workspaces({copies * copy_bytes(call)})[0]);
  float* const dv = dk + copies * rows * key_columns;
  params.dk_sum = std::exchange(params.dk, partial_view(dk, rows, sizes.keys, sizes.kv_heads, key_columns));
  params.dv_sum = std::exchange(params.dv, partial_view(dv, rows, sizes.keys, sizes.kv_heads, value_columns));
  if (copies == 1) params.dk.split = params.dv.split = 0;
  params.splits = splits;
  params.query_splits = splits / std::gcd<i64>(splits, sizes.heads / sizes.kv_heads);
  return ceil_div(rows * (key_columns + value_columns) / kSummedColumns, kHelperThreads);
}

}  // namespace

void plan_backward(Plan& plan, Supplier& supplier, const Attention& call, const Gradients& gradients) {
  fill_shared(call);
  const Sizes sizes = call.sizes();
  const Tiles& unsplit = supplier.tiles(Op::kBackward, {call.longest_q()});
  const int splits = call.k.empty() ? 1 : choose_splits(call, unsplit, plan.gpu);
  const Op op = splits > 1 ? Op::kSplitBackward : Op::kBackward;
  const Tiles& tiles = supplier.tiles(op, {call.longest_q()});
  const std::span<const Entry> kernels = supplier.kernels(op, {call.longest_q()});

  AttentionParams& params = call.params;
  params.out = gradients.out.by_token();
  params.dout = gradients.dout.by_token();
  params.dq = gradients.dq.by_token();
  params.dk = gradients.dk.by_token();
  params.dv = gradients.dv.by_token();
  params.dbias = gradients.dbias.by_score();
  params.lse = call.view_of(gradients.lse);
  params.lse_remainder = call.remainder_of(gradients.lse);
  params.dlse = gradients.dlse.by_query();
  params.delta = gradients.delta.by_query();
  const int copies = splits > room_for_copies(call, tiles) ? 1 : splits;
  const i64 summing_blocks = splits > 1 ? split(supplier, call, splits, copies) : 0;
  const i64 items = tiles.key_tiles(sizes) * splits;
  if (tiles.whole) {
    plan.add(kernels[0], params, items);
    if (splits > 1) plan.add(kernels[1], params, summing_blocks);
    return;
  }

  const auto [statistics, dq_sums, turns] = supplier.workspaces(tiles.backward_workspaces(sizes));
  params.statistics = static_cast<float*>(statistics);
  params.dq_sums = static_cast<float*>(dq_sums);
  params.turns = static_cast<int*>(turns);

  // A block streams q and dout, and adds to fp32 dq. Half of the L2 for those timed best, unless the order is fixed.
  const i64 head_bytes = call.longest_q() * (6 * call.q.size(-1) + 2 * call.v.size(-1)) * (tiles.deterministic ? 1 : 2);
  params.heads_per_sweep = heads_per_sweep(call, plan.gpu, head_bytes, 1, tiles.deterministic);
  // A few rounds of items end together only if the longest of them all go first.
  if (items <= 4 * plan.gpu.units && params.window_right >= 0) params.heads_per_sweep = 1 << 30;

  if (tiles.listing) plan_lists(plan, supplier, call, tiles, kernels.back(), /*backward=*/true);
  const i64 query_tiles = tiles.query_tiles(sizes);
  params.work_items = saturate(query_tiles);
  plan.add(kernels[0], params, query_tiles + (copies < splits) * summing_blocks);
  plan.add_solution(kernels[1], tiles, params, items,
                    {.q = &call.q, .k = &call.k, .v = &call.v, .dout = &gradients.dout}, plan.gpu.units);
  params.splits = copies;
  plan.add(kernels[2], params, query_tiles + summing_blocks);
}

}  // namespace flash_ck::binding
