// The arithmetic that the host and the kernels must agree on: how tiles are numbered, and what each has in a workspace.
#pragma once

#include "params.h"

namespace flash_ck {

// A head's tiles are numbered by slot. In a dense batch each sequence has this many.
constexpr int dense_slots(int tokens, int tile_tokens) {
  return (unsigned(tokens) + tile_tokens - 1) / unsigned(tile_tokens);
}

// A varlen batch numbers them without a prefix sum. The sequence of this index, whose first token this is, starts at
// this slot, which leaves it room for all of its tiles and at most one empty one. Indices run from -1 to `batch`, so
// that the tokens before and after the sequences have tiles too.
constexpr int first_packed_slot(int first_token, int index, int tile_tokens) {
  return unsigned(first_token) / tile_tokens + index + 1;
}

// Up to this, values may be column-major, and those that are a view of the keys are read like any others.
constexpr int kNarrowHeadDim = 256;

// The backward pass's workspaces, in 4-byte words.
constexpr int statistics_words(bool folded) { return folded ? 7 : 3; }  // for each query
constexpr int kSemaphores = 8;  // dq's semaphores for each tile of queries: one for each wave of a block
constexpr i64 first_semaphore(i64 tile) { return (1 + tile) * kSemaphores; }  // the tickets' counter comes first
constexpr int kStoredRows = 16;  // of dk or dv, that TMA stores at once: a wave's

// A mask's lists. An entry holds a tile's number, and below that the place of its bits.
constexpr int kSlotBits = 11, kMaxBitSlots = (1 << kSlotBits) - 2, kMaxListCapacity = 1 << (31 - kSlotBits);
constexpr i64 list_words(int capacity) { return 2 + capacity; }
constexpr int mask_bytes(int lane_scores) { return lane_scores > 32 ? 8 : 4; }  // of each lane's bits for a tile
enum ListerStage { kFindExtremes, kClassify, kCountTurns, kCompact, kClassifyAndCompact };

template <class Params>
constexpr bool overlaps_last_launch(const Params& params) {
  if constexpr (requires { params.attention; }) return params.attention.start != kAfter;
  if constexpr (requires { params.start; }) return params.start != kAfter;
  return false;
}

// The small kernels.
constexpr int kHelperThreads = 256;
constexpr int kCombineColumns = 4, kCombineSplits = 8;  // that one thread takes
constexpr int log2_combine_lanes(int splits) {          // of the threads that share a row's splits out
  int log2 = 0;
  while (kCombineSplits << log2 < splits) ++log2;
  return log2;
}
constexpr int kSummedColumns = 8;   // of the splits of dk or dv, likewise
constexpr int kFilledColumns = 16;  // of a row of scores, likewise; a wave's are a run
constexpr i64 rows_of(const ScoreShape& shape) { return i64(shape.batch) * shape.heads * shape.queries; }
constexpr i64 row_runs(i64 keys, int wave_size) { return (keys - 1) / (kFilledColumns * wave_size) + 1; }
constexpr int kSubnormalGain = 1 << 14;  // makes fp16's smallest normal number 1
constexpr int kPreparingWaves = 16;      // of a block that has a multiprocessor to itself

}  // namespace flash_ck
