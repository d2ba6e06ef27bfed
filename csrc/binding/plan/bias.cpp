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

// The batch entries and the heads that have a matrix of their own. The sums have the same ones as the bias.
std::pair<i64, i64> planes_of(const Attention& call, const Tensor& dbias) {
  const bool summed = dbias && is_summed(call, dbias);
  auto count = [&](int axis) { return summed || call.bias.stride(axis) ? call.bias.size(axis) : 1; };
  return {count(-4), count(-3)};
}

// Atomics queue up where a whole batch adds to a few lines of the L2. Four copies were as good as any more.
int copies_of_sums(i64 bytes, i64 batch) {
  constexpr i64 kMostBytes = 4 << 20, kMostCopies = 4, kFewestEntries = 8;
  return std::bit_floor<std::uint64_t>(
      std::clamp<i64>(std::min(kMostBytes / bytes, batch / kFewestEntries), 1, kMostCopies));
}

View contiguous(void* data, i64 batch, i64 heads, i64 rows, i64 columns) {
  return {data, (batch > 1) * heads * rows * columns, (heads > 1) * rows * columns, (rows > 1) * columns, columns > 1};
}

}  // namespace

bool is_summed(const Attention& call, const Tensor& dbias) {
  const i64 keys = call.q.rank == 4 ? call.k.size(-3) : call.max_seqlen_k;
  return dbias.size(-4) != call.q.size(-4) || dbias.size(-3) != call.q.size(-2) || dbias.size(-2) != call.q.size(-3) ||
         dbias.size(-1) != keys;
}

bool blocks_bias(const Attention& call, const Tensor& dbias, const Gpu& gpu) {
  const Tensor& bias = call.bias;
  if (!bias.stride(-2) || !bias.stride(-1)) return false;  // a lane's loads of one row are few as it is
  const Sizes sizes = call.sizes();
  // Only a plain dense call is known to read all of it. And tiles decide the rounding.
  if (sizes.packed_queries || sizes.packed_keys || call.seqused_q || call.seqused_k || call.block_table ||
      call.indices || call.is_batch_invariant() || std::min(sizes.queries, sizes.keys) < kFewestTokens)
    return false;
  const auto [batch, heads] = planes_of(call, dbias);
  const double elements = 1.0 * batch * heads * sizes.queries * sizes.keys,
               scores = 1.0 * sizes.batch * sizes.heads * sizes.queries * call.keys_of_tile(kShortKeys);
  const i64 reads = dbias && is_summed(call, dbias) ? kFewestSummedReads
                    : call.q.size(-1) > 64          ? kFewestWideReads
                                                    : kFewestReads;
  return scores >= reads * elements && scores >= kFewestScores * gpu.units &&
         elements * bias.itemsize <= kMaxBlockedBytes;
}

void BiasPlanner::before() {
  AttentionParams& params = call_.params;
  if (has_dbias() && !has_sums()) {
    params.dbias = dbias_->by_score();
    launch_fill(params.dbias, {}, dbias_->size(-1));  // the pass skips what the band hides
  }
  if (tiles_.bias_block) return copy_into_blocks();
  if (!has_sums()) return;
  const i64 batch = dbias_->size(-4), heads = dbias_->size(-3), queries = dbias_->size(-2), keys = dbias_->size(-1);
  void* const sums = supplier_.workspaces({4 * batch * heads * queries * keys})[0];
  params.dbias = contiguous(sums, batch, heads, queries, keys);
  const i64 narrow_columns = keys * 4 / dbias_->itemsize;  // zeros are the same in any type
  launch_fill(contiguous(sums, batch, heads, queries, narrow_columns), {}, narrow_columns);
}

void BiasPlanner::after() {
  if (!has_sums()) return;
  if (tiles_.bias_block)
    launch_blocks(dbias_->by_score(), {});
  else
    launch_fill(dbias_->by_score(), call_.params.dbias, dbias_->size(-1));
}

// The blocks cover whole tiles, so that no load needs a test.
void BiasPlanner::copy_into_blocks() {
  const Sizes sizes = call_.sizes();
  const auto [batch, heads] = planes_of(call_, dbias_ ? *dbias_ : Tensor{});
  std::pair live{sizes.queries, sizes.keys},
      padded{ceil_div(sizes.queries, tiles_.queries) * tiles_.queries, ceil_div(sizes.keys, tiles_.keys) * tiles_.keys};
  if (dbias_) std::swap(live.first, live.second), std::swap(padded.first, padded.second);
  const auto [rows, columns] = padded;
  const i64 elements = batch * heads * rows * columns;
  const int copies = !has_sums() ? 0 : batch > 1 ? 1 : copies_of_sums(4 * elements, sizes.batch);
  const auto [blocks, sums, _] = supplier_.workspaces({elements * call_.bias.itemsize, copies * elements * 4});
  blocked_ = {.sums = contiguous(sums, batch, heads, rows, columns),
              .batch = int(batch),
              .heads = int(heads),
              .rows = int(live.first),
              .columns = int(live.second),
              .row_blocks = int(rows / tiles_.bias_block),
              .column_blocks = int(columns / tiles_.bias_block),
              .copies = copies};
  blocked_.sums.split = elements;
  AttentionParams& params = call_.params;
  params.bias = {contiguous(blocks, batch, heads, rows, columns)};
  if (sums) params.dbias = blocked_.sums, params.dbias_copy_mask = copies - 1;
  launch_blocks(call_.bias.by_score(), params.bias);
}

void BiasPlanner::launch_blocks(const View& matrix, const View& blocks) {
  blocked_.matrix = matrix;
  blocked_.blocks = blocks;
  if (dbias_) std::swap(blocked_.matrix.token, blocked_.matrix.column);  // a backward pass's rows are keys
  const i64 waves = i64{blocked_.batch} * blocked_.heads * blocked_.row_blocks * blocked_.column_blocks;
  plan_.add(kernels_.block_bias, blocked_, ceil_div(waves * plan_.gpu.wave_size, kHelperThreads));
}

void BiasPlanner::launch_fill(const View& out, const View& sums, i64 keys) {
  const FillScoresParams params{out,      sums, int(dbias_->size(-4)), int(dbias_->size(-3)), int(dbias_->size(-2)),
                                int(keys)};
  const int lanes = plan_.gpu.wave_size;
  const i64 waves = i64{params.batch} * params.heads * params.queries * ceil_div(keys, kFilledColumns * lanes);
  plan_.add(kernels_.fill_dbias, params, ceil_div(waves * lanes, kHelperThreads));
}

}  // namespace flash_ck::binding
