// The calls of flash_ck/backends/protocol.py, whose fields these have.
#pragma once

#include <algorithm>

#include "binding/plan/tensor.h"
#include "binding/plan/tiles.h"

namespace flash_ck::binding {

inline int saturate(i64 x) { return std::min<i64>(x, kUnlimited); }

// The fields that a plan depends on. The others are in `params` already.
//
// With shared values, a key is a row of `v` and then one of `k`, which may have no columns; `q` is as wide as both.
// A scaled row's `k` is all that follows its values: their scales, and then the rotary columns.
struct Attention {
  const Tensor &q, &k, &v;
  const Tensor &cu_seqlens_q, &cu_seqlens_k, &seqused_q, &seqused_k, &leftpad_k, &cache_batch_idx, &block_table;
  const Tensor &rng_state, &bias, &attn_mask, &indices;
  i64 max_seqlen_q, max_seqlen_k, num_splits;
  double dropout_p;
  AttentionParams& params;

  Sizes sizes() const {
    const i64 keys = v.empty() ? 0 : k.size(-3) * block_table.size(-1);
    return {cu_seqlens_q ? cu_seqlens_q.size(-1) - 1 : q.size(-4),
            q.size(-2),
            k.size(-2),
            q.size(-3),
            keys,
            q.rank == 3,
            k.rank == 3};
  }

  // Guesses at the most queries and keys of one sequence.
  i64 longest_q() const { return std::min(max_seqlen_q ? max_seqlen_q : kUnlimited, q.size(-3)); }
  i64 longest_k() const { return std::min(max_seqlen_k ? max_seqlen_k : kUnlimited, sizes().keys); }

  // The most that a tile of so many queries may meet.
  i64 keys_of_tile(int queries) const {
    if (indices) return indices.size(-1);
    if (params.window_left < 0 || params.window_right < 0) return longest_k();
    return std::min(longest_k(), i64{params.window_left} + params.window_right + queries);
  }

  i64 key_bytes() const { return (k.size(-1) + v.size(-1)) * k.itemsize; }  // with its value

  bool transposes_values() const {
    return is_column_major(v) && !block_table && !indices && std::max(q.size(-1), v.size(-1)) <= kNarrowHeadDim;
  }

  // An LSE with one axis too many is stacked on its remainder, and perhaps on the largest logits.
  float* remainder_of(const Tensor& lse) const {
    return lse.rank == q.rank ? lse.pointer<float>() + lse.strides[0] : nullptr;
  }
  float* max_logits_of(const Tensor& lse) const {
    return lse.rank == q.rank && lse.sizes[0] > 2 ? lse.pointer<float>() + 2 * lse.strides[0] : nullptr;
  }
  View view_of(Tensor lse) const {
    if (lse.rank == q.rank) lse.sizes[0] = 1;
    return lse.by_query();
  }

  // Whether the caller wants a sequence's bits not to depend on its companions. Dropout has one split for another
  // reason.
  bool is_batch_invariant() const { return num_splits == 1 && dropout_p == 0; }

  // Whether it has so many sequences or queries, not in a cache and not to be split, that small blocks would fill the
  // GPU.
  bool has_many_sequences(int units) const {
    const Sizes all = sizes();
    const bool unsplit = num_splits == 0 || dropout_p != 0;
    const i64 blocks = std::max(all.batch, all.query_slots(kShortKeys)) * all.heads;
    return unsplit && !block_table && all.packed_queries == all.packed_keys && blocks >= 8 * units;
  }

  // Whether every kernel can read it as it is, and it has a query to serve.
  bool conforms() const {
    return q.itemsize <= 4 && !q.empty() && sizes().batch > 0 && load_bytes(q) == kCellBytes &&
           load_bytes(k) == kCellBytes && load_bytes(v) == kCellBytes && rng_state.has_contiguous_rows() &&
           are_indices(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, leftpad_k, cache_batch_idx, block_table,
                       indices);
  }
};

struct Gradients {
  const Tensor &out, &lse, &dout, &dlse, &dq, &dk, &dv, &dbias, &delta;
  bool deterministic;
};

struct Append {
  const Tensor &k_cache, &v_cache, &k, &v, &cache_seqlens, &cache_batch_idx, &block_table, &k_descale, &v_descale;
  const Tensor &rotary_cos, &rotary_sin, &q, &cu_seqlens_q, &cu_seqlens_k_new, &rotary_seqlens, &slot_mapping, &ends;
  bool queries_advance;

  bool conforms() const {
    return are_indices(cache_seqlens, cache_batch_idx, block_table, cu_seqlens_q, cu_seqlens_k_new, rotary_seqlens);
  }
};

}  // namespace flash_ck::binding
