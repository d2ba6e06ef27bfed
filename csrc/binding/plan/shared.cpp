// What the forward and backward passes share.
#include <cmath>
#include <numeric>

#include "binding/plan/planners.h"

namespace flash_ck::binding {
namespace {

bool shares_bias(const Tensor& bias) { return bias.rank == 4 && bias.stride(-4) == 0 && bias.size(-3) > 1; }

}  // namespace

void fill_shared(const Attention& call) {
  AttentionParams& params = call.params;
  const Sizes sizes = call.sizes();
  params.q = call.q.by_token();
  params.k = call.k.by_token();
  params.v = call.v.by_token();
  params.batch = sizes.batch;
  params.heads = sizes.heads;
  params.kv_heads = sizes.kv_heads;
  params.key_columns = call.k.size(-1);
  params.value_columns = call.v.size(-1);
  params.queries = {call.cu_seqlens_q.pointer<int>(), call.seqused_q.pointer<int>(), int(sizes.queries)};
  params.keys = {call.cu_seqlens_k.pointer<int>(), call.seqused_k.pointer<int>(), int(sizes.keys),
                 params.keys.appended};

  params.indices = {call.indices.pointer<void>(), call.indices.stride(-3), 0, call.indices.stride(-2), 1};
  params.topk = call.indices ? call.indices.size(-1) : 0;

  params.mask = call.attn_mask.by_score();
  for (const Tensor* pairwise : {&call.bias, &call.attn_mask}) {
    if (pairwise->size(-1) != 1) params.bias_keys = std::min(params.bias_keys, saturate(pairwise->size(-1)));
  }
  params.batch_first = shares_bias(call.bias);

  params.rng_state = call.rng_state.pointer<i64>();
  params.keep_threshold = std::floor(255 * (1 - call.dropout_p));
  params.keep_scale = 1 / (1 - call.dropout_p);
}

Cache cache_of(const Tensor& cache, const Tensor& entries, const Tensor& block_table, const Tensor& leftpad) {
  const View table{.data = block_table.pointer<void>(), .batch = block_table.stride(-2), .column = 1};
  return {leftpad.pointer<int>(), entries.pointer<int>(), table, saturate(cache.sizes[0]), saturate(cache.sizes[1])};
}

// Tiles of unequal length even out best when the longest of many heads go first. Equal ones gain nothing from that.
int heads_per_sweep(const Attention& call, const Gpu& gpu, i64 head_bytes, i64 sharing, bool evens_out) {
  evens_out |= call.params.window_right >= 0 || call.params.window_left >= 0 || call.cu_seqlens_q;
  const i64 fitting = std::bit_floor<std::uint64_t>(std::max<i64>(gpu.l2_bytes / std::max<i64>(head_bytes, 1), 1));
  const i64 heads = std::max((evens_out ? fitting : 1) * sharing, call.params.batch_first ? call.q.sizes[0] : 1);
  return std::min<i64>(ceil_div(heads, gpu.xcds) * gpu.xcds, 1 << 30);
}

// Only the last sweep decides how evenly the blocks end. In a wide one, the short tiles all come together, and wait for
// memory that the long ones left idle.
Sweeps narrowed(const Attention& call, const Gpu& gpu, i64 heads, i64 tiles, i64 sharing, i64 widest, i64 items) {
  const i64 step = std::lcm(sharing, gpu.xcds),
            narrow = std::max<i64>(items / std::max<i64>(tiles, 1) / step, 1) * step;
  const bool would_part_bias = call.params.batch_first && call.q.sizes[0] * tiles > gpu.units;
  if (call.cu_seqlens_q || call.cu_seqlens_k || would_part_bias || narrow >= widest || heads <= widest)
    return {int(widest)};
  return {int(narrow), saturate(ceil_div(heads - widest, narrow) * narrow)};
}

}  // namespace flash_ck::binding
