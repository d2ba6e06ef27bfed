// Kernel parameters: the one declaration that the binding and the kernels share. Their defaults make a plain call.
#pragma once

namespace flash_ck {

using i64 = long long;

constexpr int kUnlimited = 0x7fffffff;
constexpr int kMaxTokens = (1 << 30) - 1;      // a position plus a diagonal's offset fits an int
constexpr int kMaxSequenceHeads = kUnlimited;  // batch x heads
constexpr int kMaxSplits = 128;

// The work counters in a persistent kernel's module. Launches that may overlap use different ones.
constexpr int kCounterSlots = 16384;

// How a launch follows the one before it, where launches can overlap.
enum Start {
  kAfter,   // it begins by waiting for it
  kEarly,   // it waits only where it needs its results
  kBeside,  // it does not wait. That one may hold some units for long, so every work item is drawn from the counter
};

// A strided tensor, null when absent. Strides count elements, and are 0 along an axis that is broadcast or missing.
struct View {
  void* data;
  i64 batch, head, token, column;
  i64 split;  // between partial results
};

// Views of a tensor whose last axes are (batch, head), or (batch, head, token, column). The binding fills these, and
// the numbers, from the fields of a call that have their names.
struct PerHead : View {};
struct PerScore : View {};

// Where one side's sequences lie: the queries, or the keys and values.
struct Sequences {
  const int* offsets;  // varlen: batch + 1 cumulative lengths
  const int* used;     // where each sequence's live tokens end
  int tokens;          // the slots of one batch entry; with `offsets`, of all of them
  int appended;        // added to every entry of `used`
};

// How a cache holds its keys and values.
struct Cache {
  const int* leftpad;
  const int* entries;  // the cache entry of each batch entry
  View block_table;    // int32: the page of (batch, column)
  int entry_count;     // the first axis of the cache: entries, or pages
  int page_size;
};

// A tensor that a user's score or mask function indexes.
struct Captured {
  static constexpr int kMaxTensors = 8, kMaxAxes = 4;
  const void* data;
  i64 strides[kMaxAxes];
  int sizes[kMaxAxes];
  float* gradient;  // contiguous, and added to, if the backward pass is to make one
};

// The least and the greatest value that a part of a mask function takes in a tile.
struct Extremes {
  i64 least, most;
};

// The tiles that a mask shows, for kernels that walk by lists: see attention/walk.h and pipelines/lister_grid.h.
struct TileLists {
  int* entries;
  void* bits;  // of the tiles that are partly hidden
  int* turns;  // a deterministic backward pass's, by row and column
  Extremes* extremes;
  int capacity;       // the columns that a row has room for; 0 when there are no lists
  int slots;          // the tiles whose bits a row has room for
  int batch, planes;  // the batch entries, and the heads or packs of heads, that differ; or 1
  int rows, columns;  // the tiles of either side, in all of those
  int dense_count;    // if not 0: the mean length of a list from which on the backward pass is prepared ahead
  int stage, parts;   // the lister's: what this launch does, and how many blocks classify a row
};

// The heads whose tiles are dealt together, so that what they share stays in the L2.
struct Sweeps {
  int heads;
  int last = kUnlimited;  // a multiple of those. The heads from this one on are all one sweep
};

// How far a launch has got, for those that run beside it: see pipelines/progress.h.
struct Progress {
  int* words;
  int workers;
  int first_item;          // those before it were done when the launch began
  int heads, tile_tokens;  // of the order that it takes its items in
  Sweeps sweeps;
};

// Where the forward pass writes. These are as the members of AttentionParams that have their names.
struct Results {
  View out, lse;
  float *lse_remainder, *max_logits;
};

struct AttentionParams {
  // With shared values, a key is a row of `v` and then one of `k`, which may have no columns.
  View q, k, v, out, lse;  // the forward pass may do without the last
  float* lse_remainder;  // optional, and laid out like `lse`: what that lost in rounding, as -1e9 + log(n) loses log(n)
  Sequences queries, keys;
  Cache cache;
  int batch, heads, kv_heads;
  int key_columns, value_columns;  // of the rows of k and v, where those are not read in whole 16-byte cells

  // Key j is visible to query i when i + o - window_left <= j <= i + o + window_right. A negative bound opens its side.
  int window_left = -1, window_right = -1;
  int diagonal;          // o, to which `bottom_right` adds each sequence's sk - sq
  int bottom_right = 1;  // 0 or 1

  // These lie beside the lengths, since each line of parameters costs a block's start a miss.
  int start;                                         // a Start
  int work_items;                                    // tiles x heads x splits
  int heads_per_sweep = 1, last_sweep = kUnlimited;  // as in Sweeps
  int batch_first;  // 0 or 1: whether one head's batch entries are neighbours, as suits a bias that they share
  int min_queries, max_queries = kUnlimited;  // sequences of other lengths are another launch's
  int counter_slot = -1;                      // which of the module's work counters this launch may use; -1 for none

  // The forward pass splits the keys, and then `out` and `lse` are fp32 partial results. The backward pass splits each
  // KV head's query heads, and perhaps their queries, and then `dk` and `dv` are.
  int splits = 1;
  int splits_if_alike;  // if not 0: how many of them get keys when the entries of `keys.used` are nearly equal

  float scale, softcap;
  PerHead alibi_slopes, sink, q_descale, k_descale, v_descale;
  PerScore bias, mask;
  int bias_keys = kUnlimited;  // the keys that `bias`, `mask` and `random_bytes` have room for

  const i64* rng_state;  // Philox seed and offset
  int keep_threshold;    // a score survives dropout when its random byte is at most this
  float keep_scale;
  View random_bytes;

  // The gradients; or in a JVP the tangents, of which it reads those of its inputs and writes `dout` and `dlse`.
  View dout, dlse, dq, dk, dv, dbias, delta;  // dlse and delta are optional
  float* statistics;                          // workspaces, by query tile
  float* dq_sums;
  int* turns;  // a deterministic pass's semaphores, which say whose turn it is to add to dq

  Captured captured[Captured::kMaxTensors];
  TileLists lists;
  View dk_sum, dv_sum;   // where the blocks of BackwardFinish past `work_items` put the sums of the splits
  int query_splits = 1;  // the factor of the backward pass's `splits` that divides the queries
  float* max_logits;     // laid out like `lse`, for a kernel that finds them

  // int32: the keys of each query, as positions among its sequence's live keys. Any other value is skipped. Its rows
  // are contiguous, and are located as q's are, with no stride for the head.
  View indices;
  int topk;

  Progress prepared, summed;  // of a backward pass's first kernel and its main one, where the next overlaps them
  int dbias_copy_mask;        // a batch entry adds to the copy of `dbias` that these bits of its index give
  int idle_stages;            // of a decode's for keys and values: so many are not filled ahead
  int stages_gradients;       // 0 or 1: whether Hopper has tensor maps of dk and dv, in boxes of kStoredRows

  Results whole;  // optional: the call's own, for when `splits_if_alike` is 1 and so there is nothing to merge
};

// A descriptor for TMA, as the driver encodes it.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

struct HopperParams {
  AttentionParams attention;
  int keys_per_load;  // no kernel reads it, but launches by hand may set it
  TensorMap q, k, v, out, dout, dq, dk, dv;
};

struct CombineParams {
  View out_partial, lse_partial, out, lse;
  float *remainder_partial, *lse_remainder;  // optional, and laid out like the LSEs
  float *max_partial, *max_logits;           // likewise
  Sequences queries;
  int batch, heads, splits;
  int max_queries;  // the rows of each entry of the partial results; longer sequences are left alone

  int start;  // a Start
  // Optional: if these sequences' lengths are alike, there are only so many splits to merge, which may be none.
  Sequences keys;
  int key_batch, splits_if_alike;
};

// For each row of a BlockMask's blocks, the first so many of some columns.
struct BlockList {
  View counts, indices;
  int length;  // of each row of `indices`
};

struct BlockTableParams {
  BlockList lists[2];  // of the partial blocks, and optionally of the full ones
  unsigned char* table;
  int heads, rows, columns;
};

struct ScoreShape {
  int batch, heads, queries;
  i64 keys;
};

struct FillScoresParams {
  View out, sums;  // `out` becomes `value` plus so many `copies` of `sums`, which are splits
  ScoreShape shape;
  int copies;
  float value;
};

struct SumScoresParams {
  View terms, sums;    // both have contiguous rows
  ScoreShape shape;    // of `sums`, but with the keys of `terms`
  ScoreShape repeats;  // of an element of `sums` along each axis of `terms`: 1, or all of it
  int shares;          // of a row's terms. Each goes to a split of `sums`; if keys repeat, so does each run of those
};

struct OrderOffsetsParams {
  const int *query_offsets, *key_offsets;
  int *ordered_queries, *ordered_keys;
  int batch;
};

struct RefineDeltaParams {
  View out, magnified, dout, delta;  // `magnified` is `out`, as it comes with a gain of kSubnormalGain
  int batch, queries, heads, columns;
};

struct BlockScoresParams {
  View matrix, blocks, sums;  // it copies `matrix` to `blocks` and clears any `sums`; or rounds those into `matrix`
  int batch, heads, rows, columns;
  int row_blocks, column_blocks;
  int copies;  // of `sums`, which are splits
};

struct SinkGradientParams {
  View sink, dsink, lse, delta;
  float* lse_remainder;
  int batch, queries;
};

struct AppendParams {
  View q, k, v, rotated_q, k_cache, v_cache, rotary_cos, rotary_sin, k_descale, v_descale;
  Sequences keys;
  Cache cache;
  int batch, heads, kv_heads, queries, new_keys;
  int rotary_positions;
  int queries_advance;  // 0 or 1: whether query t is rotated at the first new key's position plus t

  const int *query_offsets, *new_offsets;  // of a side that is packed; `queries` or `new_keys` then counts all of it
  const int* rotary_starts;                // optional: the first new key's position, where that is not its slot
  int* ends;                               // with `new_offsets`: receives where each sequence now ends
  View slots;  // in place of `keys.used`: each new key's slot, counted through all the pages
};

}  // namespace flash_ck
