// Plans the forward pass: which tiles, how many splits, and the launches that follow.
#include <numeric>

#include "binding/plan/bias.h"

namespace flash_ck::binding {
namespace {

constexpr i64 kAnyLength = 1024;          // its tiles are good for short sequences and long
constexpr i64 kUnsplitBytes = 192 << 10;  // TMA brings one block this much in the time that merging splits takes
// Of the units. On an H100, a mixed step took 474 us with a half, 432 with this, 480 with three quarters and 528 with
// all.
constexpr double kDecodingShare = 0.6;
constexpr i64 kLastRounds = 4;  // of tiles, longest first, that are enough for the blocks to end together

class ForwardPlanner {
 public:
  ForwardPlanner(Plan& plan, Supplier& supplier, const Attention& call, const Outputs& outputs)
      : plan_(plan), supplier_(supplier), call_(call), outputs_(outputs), sizes_(call.sizes()) {}

  // Serves the sequences whose number of queries is within these bounds, on the tiles for so many `queries`. With an
  // upper bound, each sequence is one tile.
  void launch(Queries queries, int min_queries, int max_queries = kUnlimited) {
    const Tiles& tiles = supplier_.tiles(Op::kForward, queries);
    const bool one_tile = max_queries != kUnlimited;
    const i64 head_groups = sizes_.heads / tiles.packed_heads;
    const i64 slots = one_tile ? sizes_.batch + 2 : sizes_.query_slots(tiles.queries);

    AttentionParams& params = call_.params;
    params.min_queries = min_queries;
    params.max_queries = max_queries;
    // The partial results of a mixed batch have room for its short sequences alone.
    params.splits = min_queries ? 1 : call_.num_splits;
    params.splits_if_alike = 0;
    params.whole = {};
    if (params.splits == 0) split(tiles, one_tile ? sizes_.batch : slots, one_tile);
    order(tiles, head_groups);

    if (params.splits > 1) return launch_split(queries, slots, slots * head_groups * params.splits, one_tile);
    write_to(whole_);
    add_solution(supplier_.kernels(Op::kForward, queries), tiles, slots * head_groups);
  }

  // Tiles decide the rounding, and a mask's lists choose their own.
  void launch_whole(i64 longest) {
    const Tiles& usual = supplier_.tiles(Op::kForward, {longest});
    const bool free = usual.persistent && !usual.few_queries && !usual.listing && !call_.is_batch_invariant();
    int rows = free ? choose_rows(call_, usual, plan_.gpu, kGroupRows) : 0;
    // Not every problem has a tile of one warpgroup.
    if (rows == kGroupRows && !supplier_.tiles(Op::kForward, {longest, rows}).persistent)
      rows = choose_rows(call_, usual, plan_.gpu, 2 * kGroupRows);
    launch({longest, rows}, 0);
  }

  // A batch of requests to a cache mixes long prefills with decodes, and each kind gets a launch with its own tiles.
  // Decodes are bound by memory, which some of the units can saturate; so the prefills start beside them, on the rest.
  void launch_mixed(i64 longest, int few) {
    const Tiles &short_tiles = supplier_.tiles(Op::kForward, {1}),
                &long_tiles = supplier_.tiles(Op::kForward, {longest});
    // Launches of one kernel would share its work counter.
    const bool overlap = short_tiles.persistent && long_tiles.persistent && short_tiles.queries != long_tiles.queries &&
                         !long_tiles.listing;
    if (overlap) units_ = std::max<int>(units_ * kDecodingShare, 1);
    launch({1}, 0, few);
    units_ = plan_.gpu.units;
    call_.params.start = overlap ? kBeside : kAfter;
    launch({longest}, few + 1);
  }

  void merge_splits() {
    if (merge_.kernel) plan_combine(plan_, *merge_.kernel, merge_.params, merge_.entries, outputs_.out.size(-1));
  }

 private:
  void write_to(const Results& results) {
    AttentionParams& params = call_.params;
    params.out = results.out;
    params.lse = results.lse;
    params.lse_remainder = results.lse_remainder;
    params.max_logits = results.max_logits;
  }

  void order(const Tiles& tiles, i64 head_groups) {
    const i64 sharing = head_groups / sizes_.kv_heads, heads = sizes_.batch * head_groups * call_.params.splits;
    const i64 head_tiles = std::max<i64>(ceil_div(call_.longest_q(), tiles.queries), 1),
              round = units_ * tiles.resident_blocks;
    const i64 step = std::lcm(sharing, plan_.gpu.xcds),
              enough = ceil_div(kLastRounds * round, head_tiles * step) * step;
    const i64 widest = heads_per_sweep(call_, plan_.gpu, call_.longest_k() * call_.key_bytes(), sharing);
    const Sweeps sweeps = narrowed(call_, plan_.gpu, heads, head_tiles, sharing, std::min(widest, enough), round);
    call_.params.heads_per_sweep = sweeps.heads;
    call_.params.last_sweep = sweeps.last;
  }

  // Splits gain nothing once the blocks are enough to saturate the memory, unless one sequence is far the longest.
  bool is_too_small_to_split(i64 block_bytes, i64 blocks) const {
    const double idle = std::max(1 - blocks / (kDecodingShare * plan_.gpu.units), 1.0 / 3);
    return block_bytes * idle <= kUnsplitBytes;
  }

  // Splits that only ragged lengths would need may take a twentieth of the memory that the keys and values do. MLA's
  // many heads would get none that way.
  i64 affordable_splits(const Tiles& solution, i64 tiles, i64 keys) const {
    if (solution.head_dim > kNarrowHeadDim) return kMaxSplits;
    const i64 rows = tiles * solution.packed_heads * std::clamp<i64>(call_.longest_q(), 1, solution.queries);
    const double cache_bytes = 1.0 * sizes_.batch * sizes_.kv_heads * keys * call_.key_bytes();
    return std::min<double>(cache_bytes / 20 / (4.0 * rows * (outputs_.out.size(-1) + 2)), kMaxSplits);
  }

  void split(const Tiles& solution, i64 slots, bool one_tile) {
    AttentionParams& params = call_.params;
    if (!one_tile) slots = std::min(slots, sizes_.batch * ceil_div(call_.longest_q(), solution.queries));
    const i64 tiles = std::max<i64>(slots, 1) * (sizes_.heads / solution.packed_heads);
    i64 keys = call_.keys_of_tile(solution.queries);
    if (solution.persistent && solution.few_queries && is_too_small_to_split(keys * call_.key_bytes(), tiles)) keys = 0;
    const bool ragged =
        sizes_.batch > 1 && !call_.indices && (call_.seqused_k || call_.cu_seqlens_k || call_.leftpad_k);
    const int if_alike = choose_splits(solution, tiles, keys, units_, false);
    params.splits = if_alike;
    if (ragged) {
      const i64 wanted = choose_splits(solution, tiles, keys, units_, true);
      params.splits = std::max<i64>(std::min(wanted, affordable_splits(solution, tiles, keys)), if_alike);
    }
    if (if_alike < params.splits && call_.seqused_k && !call_.leftpad_k) params.splits_if_alike = if_alike;
  }

  // The partial results are (split, entry, token, head, column). With one tile a sequence, entry i is sequence i - 1.
  void launch_split(Queries queries, i64 slots, i64 items, bool one_tile) {
    AttentionParams& params = call_.params;
    const Kernels& kernels = supplier_.kernels(Op::kSplitForward, queries);
    const i64 entries = one_tile ? slots : sizes_.packed_queries ? 1 : sizes_.batch;
    const i64 tokens = one_tile ? params.max_queries : sizes_.queries, columns = outputs_.out.size(-1);
    const i64 rows = entries * tokens * sizes_.heads, lse_bytes = 4 * params.splits * rows;
    const auto [out, lse, remainder] =
        supplier_.workspaces({lse_bytes * columns, lse_bytes, lse_bytes << bool(whole_.max_logits)});
    float* const remainders = static_cast<float*>(remainder);
    View lses = partial_view(lse, rows, tokens, sizes_.heads, params.splits);
    lses.split = 1;  // neighbouring lanes merge a row's splits
    write_to({partial_view(out, rows, tokens, sizes_.heads, columns), lses, remainders,
              whole_.max_logits ? remainders + params.splits * rows : nullptr});
    const bool may_be_whole = params.splits_if_alike == 1 && call_.q.size(-1) <= kNarrowHeadDim;
    if (may_be_whole) params.whole = whole_;
    add_solution(kernels, supplier_.tiles(Op::kSplitForward, queries), items);

    const CombineParams combine{
        .out_partial = params.out,
        .lse_partial = params.lse,
        .out = whole_.out,
        .lse = whole_.lse,
        .remainder_partial = params.lse_remainder,
        .lse_remainder = whole_.lse_remainder,
        .max_partial = params.max_logits,
        .max_logits = whole_.max_logits,
        .queries = {.offsets = one_tile ? params.queries.offsets : nullptr, .tokens = params.queries.tokens},
        .batch = int(one_tile ? sizes_.batch : entries),
        .heads = params.heads,
        .splits = params.splits,
        .max_queries = int(tokens),
        .start = kEarly,
        .keys = params.splits_if_alike ? params.keys : Sequences{},
        .key_batch = params.batch,
        .splits_if_alike = may_be_whole ? 0 : params.splits_if_alike};
    merge_ = {&kernels.combine, combine, entries};
  }

  void add_solution(const Kernels& kernels, const Tiles& tiles, i64 items) {
    if (tiles.listing) plan_lists(plan_, supplier_, call_, tiles, kernels.lister, /*backward=*/false);
    AttentionParams& params = call_.params;
    if (tiles.bias_block) {
      BiasPlanner(plan_, supplier_, call_, tiles, kernels).before();
      params.start = kEarly;
    }
    // Beside prefills, a decode gets its share of the memory only by asking for more.
    params.idle_stages = units_ == plan_.gpu.units ? choose_idle_stages(call_, tiles, items, plan_.gpu) : 0;
    plan_.add_solution(kernels.main, tiles, params, items,
                       {.q = &call_.q, .k = &call_.k, .v = &call_.v, .out = &outputs_.out},
                       choose_units(call_, tiles, items, units_));
    params.start = kAfter;
  }

  Plan& plan_;
  Supplier& supplier_;
  const Attention& call_;
  const Outputs& outputs_;
  const Sizes sizes_;
  const Results whole_{outputs_.out.by_token(), call_.view_of(outputs_.lse), call_.remainder_of(outputs_.lse),
                       call_.max_logits_of(outputs_.lse)};
  int units_ = plan_.gpu.units;
  struct {
    const Entry* kernel;
    CombineParams params;
    i64 entries;
  } merge_{};
};

}  // namespace

void plan_forward(Plan& plan, Supplier& supplier, const Attention& call, const Outputs& outputs) {
  fill_shared(call);
  // A bias that stays in the L2 anyway is read sooner if not all blocks want the same lines of it at once.
  const i64 bias_bytes = call.bias.size(-3) * call.bias.size(-2) * call.bias.size(-1) * call.bias.itemsize;
  if (bias_bytes <= plan.gpu.l2_bytes / 4) call.params.batch_first = false;
  call.params.cache = cache_of(call.k, call.cache_batch_idx, call.block_table, call.leftpad_k);
  const Sizes sizes = call.sizes();
  // Tiles decide the rounding, so a call that wants the same bits in any batch cannot choose them by the batch.
  const bool any_length = call.is_batch_invariant() && sizes.packed_queries;
  const i64 longest = any_length ? kAnyLength : call.longest_q();

  const bool mixed =
      sizes.packed_queries && !sizes.packed_keys && (any_length || sizes.queries < sizes.batch * longest);
  ForwardPlanner planner(plan, supplier, call, outputs);
  const int few = mixed && call.num_splits <= 1 ? supplier.tiles(Op::kForward, {1}).queries : kUnlimited;
  if (longest > few)
    planner.launch_mixed(longest, few);
  else
    planner.launch_whole(longest);
  planner.merge_splits();

  if (outputs.random_bytes && !outputs.random_bytes.empty()) {
    call.params.random_bytes = outputs.random_bytes.by_score();
    call.params.bias_keys = outputs.random_bytes.size(-1);
    plan.add(supplier.random_bytes_kernel(), call.params, sizes.query_slots(1) * sizes.heads);
  }
}

}  // namespace flash_ck::binding
