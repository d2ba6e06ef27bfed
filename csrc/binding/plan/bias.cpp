#include "binding/plan/bias.h"

#include <utility>

namespace flash_ck::binding {
namespace {

// Of each element, for the copy to pay on an H100. Wide heads hide more of the loads, and a gradient's atomics gain
// too.
constexpr i64 kFewestReads = 8, kFewestWideReads = 16, kFewestSummedReads = 4;
constexpr i64 kFewestScores = 32 << 10;  // for each unit, or the launch costs more than it saves
constexpr i64 kFewestTokens = 32;        // on either side, or the blocks are mostly padding
constexpr i64 kMaxBlockedBytes = 256 << 20;
constexpr i64 kSummingWaves = 64;  // for each unit: as many as it can hold
constexpr i64 kMostShares = 256;   // of a sum, since one lane then adds those up

// The batch entries and the heads that have a matrix of their own. The sums have the same ones as the bias.
std::pair<i64, i64> planes_of(const Attention& call, bool sums_dbias) {
  auto count = [&](int axis) { return sums_dbias || call.bias.stride(axis) ? call.bias.size(axis) : 1; };
  return {count(-4), count(-3)};
}

// Atomics queue up where a whole batch adds to a few lines of the L2. Four copies were as good as any more.
int copies_of_sums(i64 bytes, i64 batch) {
  constexpr i64 kMostBytes = 4 << 20, kMostCopies = 4, kFewestEntries = 8;
  return std::bit_floor<std::uint64_t>(
      std::clamp<i64>(std::min(kMostBytes / bytes, batch / kFewestEntries), 1, kMostCopies));
}

// Its copies, as splits, follow one another.
View contiguous(void* data, const ScoreShape& shape) {
  const i64 plane = shape.queries * shape.keys;
  return {.data = data,
          .batch = (shape.batch > 1) * shape.heads * plane,
          .head = (shape.heads > 1) * plane,
          .token = (shape.queries > 1) * shape.keys,
          .column = shape.keys > 1,
          .split = rows_of(shape) * shape.keys};
}

ScoreShape shape_of(const Tensor& pairwise) {
  return {int(pairwise.size(-4)), int(pairwise.size(-3)), int(pairwise.size(-2)), pairwise.size(-1)};
}

ScoreShape scores_of(const Attention& call) {
  return {int(call.q.size(-4)), int(call.q.size(-2)), int(call.q.size(-3)),
          call.q.rank == 4 ? call.k.size(-3) : call.max_seqlen_k};
}

}  // namespace

bool is_broadcast(const Attention& call, const Tensor& dbias) {
  const ScoreShape own = shape_of(dbias), all = scores_of(call);
  return rows_of(own) != rows_of(all) || own.keys != all.keys;
}

bool blocks_bias(const Attention& call, bool sums_dbias, const Gpu& gpu) {
  const Tensor& bias = call.bias;
  if (!bias.stride(-2) || !bias.stride(-1)) return false;  // a lane's loads of one row are few as it is
  const Sizes sizes = call.sizes();
  // Only a plain dense call is known to read all of it. And tiles decide the rounding.
  if (sizes.packed_queries || sizes.packed_keys || call.seqused_q || call.seqused_k || call.block_table ||
      call.indices || call.is_batch_invariant() || std::min(sizes.queries, sizes.keys) < kFewestTokens)
    return false;
  const auto [batch, heads] = planes_of(call, sums_dbias);
  const double elements = 1.0 * batch * heads * sizes.queries * sizes.keys,
               scores = 1.0 * sizes.batch * sizes.heads * sizes.queries * call.keys_of_tile(kShortKeys);
  const i64 reads = sums_dbias ? kFewestSummedReads : call.q.size(-1) > 64 ? kFewestWideReads : kFewestReads;
  return scores >= reads * elements && scores >= kFewestScores * gpu.units &&
         elements * bias.itemsize <= kMaxBlockedBytes;
}

void BiasPlanner::before() {
  AttentionParams& params = call_.params;
  if (way_ == kStored || way_ == kStoredAndSummed) {
    const ScoreShape all = scores_of(call_);
    params.dbias = way_ == kStored ? dbias_->by_score() : contiguous(allocate(all, dbias_->itemsize), all);
    params.bias_keys = std::min(params.bias_keys, saturate(all.keys));
    plan_fill(plan_, kernels_.fill_dbias, {.out = params.dbias, .shape = all});  // the pass skips what the band hides
  }
  if (tiles_.bias_block) return copy_into_blocks();
  if (way_ != kAdded) return;
  ScoreShape shape = shape_of(*dbias_);
  params.dbias = contiguous(allocate(shape, 4), shape);
  shape.keys *= 4 / dbias_->itemsize;  // zeros are the same in any type
  plan_fill(plan_, kernels_.fill_dbias, {.out = contiguous(params.dbias.data, shape), .shape = shape});
}

void BiasPlanner::after() {
  if (way_ == kStoredAndSummed)
    sum_terms();
  else if (way_ == kAdded && tiles_.bias_block)
    launch_blocks(dbias_->by_score(), {});
  else if (way_ == kAdded)
    round(call_.params.dbias, 1);
}

// Where the sums are too few to fill the GPU, several waves share out the terms of each.
void BiasPlanner::sum_terms() {
  const ScoreShape own = shape_of(*dbias_), all = scores_of(call_);
  if (all.keys == 0) return round({}, 0);
  const ScoreShape shape{own.batch, own.heads, own.queries, all.keys},
      repeats{all.batch / own.batch, all.heads / own.heads, all.queries / own.queries, all.keys / own.keys};
  const i64 runs = row_runs(all.keys, plan_.gpu.wave_size), waves = rows_of(own) * runs;
  const int shares = std::min({ceil_div(kSummingWaves * plan_.gpu.units, waves), rows_of(repeats), kMostShares});
  const int copies = repeats.keys > 1 ? shares * runs : shares;
  const View sums = contiguous(allocate(own, 4 * copies), own);
  plan_.add_waves(kernels_.sum_dbias, SumScoresParams{call_.params.dbias, sums, shape, repeats, shares},
                  waves * shares);
  round(sums, copies);
}

void BiasPlanner::round(const View& sums, int copies) {
  plan_fill(plan_, kernels_.fill_dbias, {dbias_->by_score(), sums, shape_of(*dbias_), copies});
}

// The blocks cover whole tiles, so that no load needs a test.
void BiasPlanner::copy_into_blocks() {
  const Sizes sizes = call_.sizes();
  const auto [batch, heads] = planes_of(call_, way_ == kAdded);
  std::pair live{sizes.queries, sizes.keys},
      padded{ceil_div(sizes.queries, tiles_.queries) * tiles_.queries, ceil_div(sizes.keys, tiles_.keys) * tiles_.keys};
  if (dbias_) std::swap(live.first, live.second), std::swap(padded.first, padded.second);
  const auto [rows, columns] = padded;
  const ScoreShape shape{int(batch), int(heads), int(rows), columns};
  const i64 elements = rows_of(shape) * columns;
  const int copies = way_ != kAdded ? 0 : batch > 1 ? 1 : copies_of_sums(4 * elements, sizes.batch);
  const auto [blocks, sums, _] = supplier_.workspaces({elements * call_.bias.itemsize, copies * elements * 4});
  blocked_ = {.sums = contiguous(sums, shape),
              .batch = int(batch),
              .heads = int(heads),
              .rows = int(live.first),
              .columns = int(live.second),
              .row_blocks = int(rows / tiles_.bias_block),
              .column_blocks = int(columns / tiles_.bias_block),
              .copies = copies};
  AttentionParams& params = call_.params;
  params.bias = {contiguous(blocks, shape)};
  if (sums) params.dbias = blocked_.sums, params.dbias_copy_mask = copies - 1;
  launch_blocks(call_.bias.by_score(), params.bias);
}

void BiasPlanner::launch_blocks(const View& matrix, const View& blocks) {
  blocked_.matrix = matrix;
  blocked_.blocks = blocks;
  if (dbias_) std::swap(blocked_.matrix.token, blocked_.matrix.column);  // a backward pass's rows are keys
  const i64 waves = i64{blocked_.batch} * blocked_.heads * blocked_.row_blocks * blocked_.column_blocks;
  plan_.add_waves(kernels_.block_bias, blocked_, waves);
}

}  // namespace flash_ck::binding
