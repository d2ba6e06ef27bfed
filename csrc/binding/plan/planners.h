// From a call's sizes to its launches. This is arithmetic alone: which kernels there are is the library's business.
#pragma once

#include "binding/plan/plan.h"

namespace flash_ck::binding {

enum class Op { kForward, kSplitForward, kBackward, kSplitBackward, kJvp };

// What a solution is chosen for.
struct Queries {
  i64 longest;
  int most_rows = 0;  // of a tile, where the usual ones would leave much of the GPU idle

  bool operator==(const Queries&) const = default;
};

// A solution's kernels, by what they do. It has those that it may need: see `roles` in flash_ck/rtc/variants.py.
struct Kernels {
  Entry main, combine, lister;
  Entry order_offsets, prepare, prepare_ahead, finish;
  Entry block_bias, fill_dbias, sum_dbias;
};

// What a planner asks of its caller.
class Supplier {
 public:
  virtual const Tiles& tiles(Op op, Queries queries) = 0;
  virtual const Kernels& kernels(Op op, Queries queries) = 0;
  virtual const Entry& random_bytes_kernel() = 0;
  // Scratch memory of these sizes, which lasts until the launches have run. A size of 0 gives null.
  virtual std::array<void*, 3> workspaces(const std::array<i64, 3>& bytes) = 0;
};

struct Outputs {
  const Tensor &out, &lse, &random_bytes;
};

// Those of the inputs may be absent.
struct Tangents {
  const Tensor &q, &k, &v, &bias, &out, &lse;
};

void plan_forward(Plan& plan, Supplier& supplier, const Attention& call, const Outputs& outputs);
void plan_backward(Plan& plan, Supplier& supplier, const Attention& call, const Gradients& gradients);
void plan_jvp(Plan& plan, Supplier& supplier, const Attention& call, const Tensor& out, const Tensor& lse,
              const Tangents& tangents);
// Comes before the launch that walks by them, once its parameters say which sequences it serves.
void plan_lists(Plan& plan, Supplier& supplier, const Attention& call, const Tiles& tiles, const Entry& lister,
                bool backward);
void plan_append(Plan& plan, const Entry& kernel, const Append& call, const Tensor& rotated_q);
// `params` has its views and its sizes.
void plan_combine(Plan& plan, const Entry& kernel, CombineParams params, i64 entries, i64 columns);
void plan_fill(Plan& plan, const Entry& kernel, const FillScoresParams& params);

constexpr int kGroupRows = 64;  // of one of Hopper's warpgroups

// The rows of the forward tile that ends the call soonest, or 0 if that is the usual one.
int choose_rows(const Attention& call, const Tiles& usual, const Gpu& gpu, int fewest_rows);
// How many ways to split `keys`, so that so many tiles fill the GPU.
int choose_splits(const Tiles& solution, i64 tiles, i64 keys, int units, bool ragged);
// How many of the units a persistent launch is to take.
int choose_units(const Attention& call, const Tiles& solution, i64 items, int units);
// How many of its stages a launch is to leave empty.
int choose_idle_stages(const Attention& call, const Tiles& solution, i64 items, const Gpu& gpu);

// Of contiguous partial results, (split, entry, token, head, column), with `rows` to a split.
inline View partial_view(void* data, i64 rows, i64 tokens, i64 heads, i64 columns) {
  return {data, tokens * heads * columns, columns, heads * columns, 1, rows * columns};
}

// What both passes have in their parameters.
void fill_shared(const Attention& call);
Cache cache_of(const Tensor& cache, const Tensor& entries, const Tensor& block_table, const Tensor& leftpad);
// How many heads to deal together. `sharing` of them read the same `head_bytes`, over and over.
int heads_per_sweep(const Attention& call, const Gpu& gpu, i64 head_bytes, i64 sharing, bool evens_out = false);
// Sweeps of about so many `items`, and a last one of up to the `widest` heads. Each of the `heads` has so many `tiles`.
Sweeps narrowed(const Attention& call, const Gpu& gpu, i64 heads, i64 tiles, i64 sharing, i64 widest, i64 items);

}  // namespace flash_ck::binding
