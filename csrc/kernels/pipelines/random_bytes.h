// Writes out dropout's bytes, for callers who ask to see the mask. A block takes one query of one head.
#pragma once

#include "attention/dropout.h"
#include "attention/schedule.h"

namespace flash_ck {

template <class Config>
struct RandomBytes {
  using Params = AttentionParams;
  using Shared = None;
  static constexpr int kThreads = 64, kOccupancy = 1;

  static DEVICE void run(const Params& params, Shared&) {
    const Item item = find_item<1>(params.queries, params.batch, params.heads, {params.heads}, 1, block_index());
    const Sequence sequence = find_sequence<false>(params, item.sequence);
    const int query = item.tile;
    if (item.tiles == 0 || query >= sequence.queries.capacity) return;
    const Philox philox(params, sequence.batch, item.head);
    u8* row = sequence.queries.token<u8>(params.random_bytes, item.head, query);
    for (int key = thread_index(); key < params.bias_keys; key += kThreads) {
      const Words<4> words = philox.draw(dropout_group(query), dropout_group(key));
      u32 word = 0;
      UNROLL
      for (u32 i = 0; i < 4; ++i) word = dropout_member(query) == i ? words[i] : word;
      const bool live = query < sequence.queries.length && key < sequence.keys.length;
      row[key * params.random_bytes.column] = live ? word >> 8 * dropout_member(key) : 0;
    }
  }
};

}  // namespace flash_ck
