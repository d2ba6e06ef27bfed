// Every field of params.h, in its order. layout.cpp does not compile while one is missing.
#pragma once

#include "params.h"

namespace flash_ck::binding {

#define FIELD(name) visit(#name, self.name)

constexpr void fields(const View& self, auto&& visit) {
  FIELD(data);
  FIELD(batch);
  FIELD(head);
  FIELD(token);
  FIELD(column);
  FIELD(split);
}

constexpr void fields(const Sequences& self, auto&& visit) {
  FIELD(offsets);
  FIELD(used);
  FIELD(tokens);
  FIELD(appended);
}

constexpr void fields(const Cache& self, auto&& visit) {
  FIELD(leftpad);
  FIELD(entries);
  FIELD(block_table);
  FIELD(entry_count);
  FIELD(page_size);
}

constexpr void fields(const Captured& self, auto&& visit) {
  FIELD(data);
  FIELD(strides);
  FIELD(sizes);
}

constexpr void fields(const AttentionParams& self, auto&& visit) {
  FIELD(q);
  FIELD(k);
  FIELD(v);
  FIELD(out);
  FIELD(lse);
  FIELD(lse_remainder);
  FIELD(queries);
  FIELD(keys);
  FIELD(cache);
  FIELD(batch);
  FIELD(heads);
  FIELD(kv_heads);
  FIELD(key_columns);
  FIELD(value_columns);
  FIELD(window_left);
  FIELD(window_right);
  FIELD(diagonal);
  FIELD(bottom_right);
  FIELD(scale);
  FIELD(softcap);
  FIELD(alibi_slopes);
  FIELD(bias);
  FIELD(mask);
  FIELD(sink);
  FIELD(q_descale);
  FIELD(k_descale);
  FIELD(v_descale);
  FIELD(bias_keys);
  FIELD(rng_state);
  FIELD(keep_threshold);
  FIELD(keep_scale);
  FIELD(random_bytes);
  FIELD(work_items);
  FIELD(heads_per_sweep);
  FIELD(batch_first);
  FIELD(min_queries);
  FIELD(max_queries);
  FIELD(counter_slot);
  FIELD(splits);
  FIELD(splits_if_alike);
  FIELD(dout);
  FIELD(dlse);
  FIELD(dq);
  FIELD(dk);
  FIELD(dv);
  FIELD(dbias);
  FIELD(delta);
  FIELD(statistics);
  FIELD(dq_sums);
  FIELD(turns);
  FIELD(captured);
}

constexpr void fields(const HopperParams& self, auto&& visit) {
  FIELD(attention);
  FIELD(keys_per_load);
  FIELD(q);
  FIELD(k);
  FIELD(v);
  FIELD(out);
  FIELD(dout);
}

constexpr void fields(const CombineParams& self, auto&& visit) {
  FIELD(out_partial);
  FIELD(lse_partial);
  FIELD(out);
  FIELD(lse);
  FIELD(remainder_partial);
  FIELD(lse_remainder);
  FIELD(queries);
  FIELD(batch);
  FIELD(heads);
  FIELD(splits);
  FIELD(log2_split_lanes);
  FIELD(max_queries);
}

constexpr void fields(const AppendParams& self, auto&& visit) {
  FIELD(q);
  FIELD(k);
  FIELD(v);
  FIELD(rotated_q);
  FIELD(k_cache);
  FIELD(v_cache);
  FIELD(rotary_cos);
  FIELD(rotary_sin);
  FIELD(k_descale);
  FIELD(v_descale);
  FIELD(keys);
  FIELD(cache);
  FIELD(batch);
  FIELD(heads);
  FIELD(kv_heads);
  FIELD(queries);
  FIELD(new_keys);
  FIELD(rotary_positions);
  FIELD(queries_advance);
}

#undef FIELD

}  // namespace flash_ck::binding
