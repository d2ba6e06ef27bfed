// Plans the forward pass that carries tangents. It is for training, and so never splits its keys.
#include "binding/plan/planners.h"

namespace flash_ck::binding {

void plan_jvp(Plan& plan, Supplier& supplier, const Attention& call, const Tensor& out, const Tensor& lse,
              const Tangents& tangents) {
  fill_shared(call);
  const Sizes sizes = call.sizes();
  const Tiles& tiles = supplier.tiles(Op::kJvp, {call.longest_q()});
  const Kernels& kernels = supplier.kernels(Op::kJvp, {call.longest_q()});

  AttentionParams& params = call.params;
  params.cache = cache_of(call.k, call.cache_batch_idx, call.block_table, call.leftpad_k);
  params.out = out.by_token();
  params.lse = call.view_of(lse);
  params.lse_remainder = call.remainder_of(lse);
  params.max_logits = call.max_logits_of(lse);
  params.dq = tangents.q.by_token();
  params.dk = tangents.k.by_token();
  params.dv = tangents.v.by_token();
  params.dbias = tangents.bias.by_score();
  params.dout = tangents.out.by_token();
  params.dlse = tangents.lse.by_query();
  const i64 columns = call.k.size(-1) * (1 + bool(tangents.k)) + call.v.size(-1) * (1 + bool(tangents.v));
  params.heads_per_sweep =
      heads_per_sweep(call, plan.gpu, call.longest_k() * columns * call.k.itemsize, sizes.heads / sizes.kv_heads);

  if (tiles.listing) plan_lists(plan, supplier, call, tiles, kernels.lister, /*backward=*/false);
  const Mapped mapped{
      .q = &call.q, .k = &call.k, .v = &call.v, .dq = &tangents.q, .dk = &tangents.k, .dv = &tangents.v};
  plan.add_solution(kernels.main, tiles, params, tiles.query_tiles(sizes), mapped, plan.gpu.units);
}

}  // namespace flash_ck::binding
