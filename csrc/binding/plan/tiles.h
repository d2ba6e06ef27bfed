// What the host needs to know of a solution, and how large that makes a launch.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>

#include "sizes.h"

namespace flash_ck::binding {

// Of one call. Where a side is packed, its count is that of the whole batch's tokens.
struct Sizes {
  i64 batch, heads, kv_heads, queries, keys;
  bool packed_queries, packed_keys;

  // The tiles of one head, empty ones included.
  i64 query_slots(int tile) const { return slots(queries, packed_queries, tile); }
  i64 key_slots(int tile) const { return slots(keys, packed_keys, tile); }

 private:
  i64 slots(i64 tokens, bool packed, int tile) const {
    return packed ? first_packed_slot(tokens, 0, tile) + batch + 1 : batch * dense_slots(tokens, tile);
  }
};

using Box = std::array<std::uint32_t, 4>;  // of a tensor map, along (column, head, token, entry)

// Of a solution that walks by lists.
struct Listing {
  int tile_scores;
  int terms;  // of its mask function, on either side
  bool reads_batch, reads_head;
};

struct Tiles {
  int queries, keys, packed_heads;
  int head_dim, dq_columns, stages;
  int resident_blocks;  // about how many a compute unit runs at once
  bool few_queries;     // whether it is made for decoding, and so is bound by memory
  bool persistent;      // whether its blocks stay for more work
  bool folds_statistics, deterministic;
  bool whole;      // whether a block of the backward pass takes all of a sequence's keys
  int bias_block;  // the size of the blocks that it reads the bias in, or 0
  std::optional<Listing> listing;
  std::optional<Box> q_box, k_box, v_box, out_box, dout_box;

  i64 query_tiles(const Sizes& sizes) const { return sizes.query_slots(queries) * (sizes.heads / packed_heads); }
  i64 key_tiles(const Sizes& sizes) const {
    return (whole ? sizes.batch + 2 * sizes.packed_keys : sizes.key_slots(keys)) * sizes.kv_heads;
  }

  // The bytes of `statistics`, `dq_sums` and `turns`.
  std::array<i64, 3> backward_workspaces(const Sizes& sizes) const {
    const i64 tiles = query_tiles(sizes), rows = tiles * queries;
    return {4 * rows * statistics_words(folds_statistics), 4 * rows * dq_columns,
            deterministic ? 4 * first_semaphore(tiles) : 0};
  }
};

constexpr int kShortKeys = 128;  // the most that any tiling for short sequences is made for

// Lengths of one class take the same solution. Few queries are told apart, since they choose the tiles for decoding.
inline i64 key_class(i64 keys) { return std::bit_ceil(std::uint64_t(keys)); }
// The tiles for short sequences fit their keys closely.
inline i64 fine_key_class(i64 keys) { return keys <= kShortKeys ? (keys + 15) / 16 * 16 : key_class(keys); }
// A window's width, or 0 if a side is open. No row of a tile table tells those up to 128 apart, nor those past 2048.
inline int window_class(const AttentionParams& params) {
  const i64 width = i64{params.window_left} + params.window_right;
  if (params.window_left < 0 || params.window_right < 0 || width > 2048) return 0;
  return key_class(std::max<i64>(width, 128));
}
inline i64 query_class(i64 queries) { return queries <= 16 ? queries : key_class(queries); }

}  // namespace flash_ck::binding
