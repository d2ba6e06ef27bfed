// Plans the kernels that have no tiles to choose: appends, fills, and the merging of partial results.
#include "binding/plan/planners.h"

namespace flash_ck::binding {

void plan_append(Plan& plan, const Entry& kernel, const Append& call, const Tensor& rotated_q) {
  auto table = [](const Tensor& angles) {
    return View{.data = angles.pointer<void>(), .token = angles.stride(-2), .column = angles.stride(-1)};
  };
  const AppendParams params{
      .q = call.q.by_token(),
      .k = call.k.by_token(),
      .v = call.v.by_token(),
      .rotated_q = rotated_q.by_token(),
      .k_cache = call.k_cache.by_token(),
      .v_cache = call.v_cache.by_token(),
      .rotary_cos = table(call.rotary_cos),
      .rotary_sin = table(call.rotary_sin),
      .k_descale = call.k_descale.by_head(),
      .v_descale = call.v_descale.by_head(),
      .keys = {.used = call.cache_seqlens.pointer<int>(),
               .tokens = saturate(call.k_cache.size(-3) * call.block_table.size(-1))},
      .cache = cache_of(call.k_cache, call.cache_batch_idx, call.block_table, {}),
      .batch = int(call.cache_seqlens.size(-1)),
      .heads = int(rotated_q.size(-2)),
      .kv_heads = int(call.k.size(-2)),
      .queries = rotated_q ? int(rotated_q.size(-3)) : 0,
      .new_keys = int(call.k.size(-3)),
      .rotary_positions = saturate(call.rotary_cos.size(-2)),
      .queries_advance = call.queries_advance,
      .query_offsets = call.cu_seqlens_q.pointer<int>(),
      .new_offsets = call.cu_seqlens_k_new.pointer<int>(),
      .rotary_starts = call.rotary_seqlens.pointer<int>(),
      .ends = call.ends.pointer<int>(),
      .slots = {.data = call.slot_mapping.pointer<void>(), .token = call.slot_mapping.stride(-1)}};
  auto rows = [](const Tensor& tensor) { return tensor ? tensor.size(-4) * tensor.size(-3) * tensor.size(-2) : 0; };
  // A wave takes a row, and a thread one of the ends.
  const i64 threads = (rows(call.k) + rows(call.v) + rows(rotated_q)) * plan.gpu.wave_size;
  plan.add(kernel, params, ceil_div(std::max<i64>(threads, call.ends ? params.batch : 0), kHelperThreads));
}

void plan_combine(Plan& plan, const Entry& kernel, CombineParams params, i64 entries, i64 columns) {
  const i64 cells = entries * params.max_queries * params.heads * ceil_div(columns, kCombineColumns);
  plan.add(kernel, params, ceil_div(cells << log2_combine_lanes(params.splits), kHelperThreads));
}

void plan_fill(Plan& plan, const Entry& kernel, const FillScoresParams& params) {
  if (params.shape.keys > 0)
    plan.add_waves(kernel, params, rows_of(params.shape) * row_runs(params.shape.keys, plan.gpu.wave_size));
}

}  // namespace flash_ck::binding
