// Turns the lists of a BlockMask into a byte for each block. Each row of them has a block of threads.
#pragma once

#include "attention/sequence.h"

namespace flash_ck {

template <class Config>
struct BlockTable {
  using Params = BlockTableParams;
  using Shared = None;
  static constexpr int kThreads = 64, kOccupancy = 1;

  static DEVICE void run(const Params& params, Shared&) {
    const u32 plane = u32(block_index()) / params.rows;
    const int batch = plane / params.heads, head = plane % params.heads, row = u32(block_index()) % params.rows;
    u8* const table = params.table + i64(block_index()) * params.columns;
    for (int column = thread_index(); column < params.columns; column += kThreads) table[column] = 0;
    for (int kind = 0; kind < 2 && params.lists[kind].counts.data; ++kind) {
      const BlockList& list = params.lists[kind];
      const int count = min(*locate<const int>(list.counts, batch, head, row), list.length);
      block_sync();
      for (int i = thread_index(); i < count; i += kThreads) {
        const u32 column = locate<const int>(list.indices, batch, head, row)[i * list.indices.column];
        if (column < u32(params.columns)) table[column] = 1 + kind;
      }
    }
  }
};

}  // namespace flash_ck
