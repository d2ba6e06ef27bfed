// Plans the backward pass.
#include "binding/plan/planners.h"

namespace flash_ck::binding {

// A block sums dk and dv over a KV head's query heads. With too few blocks, several share the heads out.
int choose_head_splits(const Sizes& sizes, int units) {
  constexpr int kTypicalKeys = 128;  // in a tile
  const i64 group = sizes.heads / sizes.kv_heads;
  const i64 blocks = std::max<i64>(sizes.key_slots(kTypicalKeys) * sizes.kv_heads, 1);
  // Two rounds of blocks are the fewest that can even out a causal mask's triangle.
  int splits = 1;
  while (splits < group && (group % splits != 0 || blocks * splits < 1.9 * units)) ++splits;
  return splits;
}

void plan_backward(Plan& plan, Supplier& supplier, const Attention& call, const Gradients& gradients) {
  fill_shared(call);
  const Sizes sizes = call.sizes();
  const bool split = gradients.dk.rank > call.k.rank;
  const Op op = split ? Op::kSplitBackward : Op::kBackward;
  const Tiles& tiles = supplier.tiles(op, call.longest_q());
  const std::span<const Entry> kernels = supplier.kernels(op, call.longest_q());
  const auto [statistics, dq_sums, turns] = supplier.workspaces(tiles.backward_workspaces(sizes));

  auto key_gradient = [&](const Tensor& tensor) {
    View view = tensor.by_token();
    view.split = split ? tensor.strides[0] : 0;
    return view;
  };
  AttentionParams& params = call.params;
  params.out = gradients.out.by_token();
  params.dout = gradients.dout.by_token();
  params.dq = gradients.dq.by_token();
  params.dk = key_gradient(gradients.dk);
  params.dv = key_gradient(gradients.dv);
  params.dbias = gradients.dbias.by_score();
  params.lse = call.view_of(gradients.lse);
  params.lse_remainder = call.remainder_of(gradients.lse);
  params.dlse = gradients.dlse.by_query();
  params.delta = gradients.delta.by_query();
  params.statistics = static_cast<float*>(statistics);
  params.dq_sums = static_cast<float*>(dq_sums);
  params.turns = static_cast<int*>(turns);
  params.splits = split ? gradients.dk.sizes[0] : 1;

  // A block streams q and dout, and adds to fp32 dq. Half of the L2 for those timed best, unless the order is fixed.
  const i64 head_bytes = call.longest_q() * (6 * call.q.size(-1) + 2 * call.v.size(-1)) * (tiles.deterministic ? 1 : 2);
  params.heads_per_sweep = heads_per_sweep(call, plan.gpu, head_bytes, 1, tiles.deterministic);

  if (tiles.listing) plan_lists(plan, supplier, call, tiles, kernels.back(), /*backward=*/true);
  const i64 query_tiles = tiles.query_tiles(sizes);
  params.work_items = saturate(query_tiles);
  plan.add(kernels[0], params, query_tiles);
  plan.add_solution(kernels[1], tiles, params, tiles.key_tiles(sizes) * params.splits,
                    {.q = &call.q, .k = &call.k, .v = &call.v, .dout = &gradients.dout});
  plan.add(kernels[2], params, query_tiles);
}

}  // namespace flash_ck::binding
