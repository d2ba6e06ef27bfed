// Plans the backward pass.
#include <numeric>
#include <utility>

#include "binding/plan/backward_cost.h"
#include "binding/plan/bias.h"

namespace flash_ck::binding {
namespace {

// Points dk and dv at fp32 partial results, and gives the blocks that sum those.
i64 split(Supplier& supplier, const Attention& call, const Sharing& sharing) {
  const int splits = sharing.splits, copies = sharing.copies;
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

// Gives the launches the words by which each follows the one before.
void keep_pace(Supplier& supplier, const Attention& call, const Tiles& tiles, const Overlap& overlap, int main_blocks) {
  AttentionParams& params = call.params;
  const int waves = overlap.preparing_units * kPreparingWaves, group = params.heads / params.kv_heads;
  const Sweeps own{params.heads_per_sweep, params.last_sweep};
  const int sweep = std::min<i64>(ceil_div(own.heads, params.splits) * group, 1 << 30);
  const int last = own.last == kUnlimited ? kUnlimited : i64{own.last} / params.splits * group / sweep * sweep;
  int* const words = static_cast<int*>(supplier.workspaces({4 * (waves + main_blocks)})[0]);
  params.prepared = {words, waves, overlap.prepared_first, params.heads, tiles.queries, {sweep, last}};
  params.summed = {words + waves, main_blocks, 0, params.kv_heads * params.splits, tiles.keys, own};
}

// Points the call at copies of its offsets that are in order.
void order_offsets(Plan& plan, Supplier& supplier, const Entry& kernel, AttentionParams& params) {
  const i64 bytes = 4 * (i64{params.batch} + 1);
  const auto [queries, keys, _] = supplier.workspaces({bytes, bytes});
  const OrderOffsetsParams ordering{params.queries.offsets, params.keys.offsets, static_cast<int*>(queries),
                                    static_cast<int*>(keys), params.batch};
  plan.add(kernel, ordering, 2);
  params.queries.offsets = ordering.ordered_queries;
  params.keys.offsets = ordering.ordered_keys;
}

}  // namespace

void plan_backward(Plan& plan, Supplier& supplier, const Attention& call, const Gradients& gradients) {
  fill_shared(call);
  const Sizes sizes = call.sizes();
  const Sharing sharing = choose_sharing(call, supplier.tiles(Op::kBackward, {call.longest_q()}), plan.gpu);
  const int splits = sharing.splits;
  const Op op = splits > 1 ? Op::kSplitBackward : Op::kBackward;
  const Tiles& tiles = supplier.tiles(op, {call.longest_q()});
  const Kernels& kernels = supplier.kernels(op, {call.longest_q()});

  AttentionParams& params = call.params;
  params.out = gradients.out.by_token();
  params.dout = gradients.dout.by_token();
  params.dq = gradients.dq.by_token();
  params.dk = gradients.dk.by_token();
  params.dv = gradients.dv.by_token();
  params.lse = call.view_of(gradients.lse);
  params.lse_remainder = call.remainder_of(gradients.lse);
  params.dlse = gradients.dlse.by_query();
  params.delta = gradients.delta.by_query();
  params.heads_per_sweep = sharing.sweeps.heads;
  params.last_sweep = sharing.sweeps.last;
  const i64 summing_blocks = splits > 1 ? split(supplier, call, sharing) : 0;
  const i64 items = tiles.key_tiles(sizes) * splits;
  if (kernels.order_offsets.kernel && call.cu_seqlens_q && call.cu_seqlens_k)
    order_offsets(plan, supplier, kernels.order_offsets, params);
  BiasPlanner bias(plan, supplier, call, tiles, kernels, &gradients.dbias);
  bias.before();
  if (tiles.whole) {
    plan.add(kernels.main, params, items);
    if (splits > 1) plan.add(kernels.finish, params, summing_blocks);
    return bias.after();
  }

  const auto [statistics, dq_sums, turns] = supplier.workspaces(tiles.backward_workspaces(sizes));
  params.statistics = static_cast<float*>(statistics);
  params.dq_sums = static_cast<float*>(dq_sums);
  params.turns = static_cast<int*>(turns);
  if (tiles.listing) plan_lists(plan, supplier, call, tiles, kernels.lister, /*backward=*/true);
  const auto overlap = kernels.prepare_ahead.kernel ? choose_overlap(call, tiles, sharing, plan.gpu) : std::nullopt;
  const int main_blocks = std::min<i64>(items, plan.gpu.units - (overlap ? overlap->finishing_units : 0));
  if (overlap) keep_pace(supplier, call, tiles, *overlap, main_blocks);

  const int query_tiles = saturate(tiles.query_tiles(sizes));
  if (overlap && params.lists.capacity > 0) params.lists.dense_count = overlap->dense_count;
  params.work_items = overlap && !params.lists.dense_count ? overlap->prepared_first : query_tiles;
  plan.add(kernels.prepare, params, params.work_items + (sharing.copies < splits) * summing_blocks);
  params.work_items = query_tiles;
  if (overlap) plan.add(kernels.prepare_ahead, params, overlap->preparing_units);
  // A deterministic pass's first need is a ticket, which the first kernel resets.
  const bool early = tiles.persistent && !tiles.deterministic && query_tiles > 0;
  params.start = overlap ? kBeside : early ? kEarly : kAfter;
  Mapped mapped{.q = &call.q, .k = &call.k, .v = &call.v, .dout = &gradients.dout};
  params.stages_gradients = splits == 1;
  if (splits == 1) mapped.dk = &gradients.dk, mapped.dv = &gradients.dv;
  plan.add_solution(kernels.main, tiles, params, items, mapped, main_blocks);
  params.splits = sharing.copies;
  if (!overlap) params.start = kAfter;
  plan.add(kernels.finish, params, query_tiles + summing_blocks);
  bias.after();
}

}  // namespace flash_ck::binding
