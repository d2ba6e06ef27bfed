// A work item of the forward pass.
#pragma once

#include "attention/chosen_keys.h"
#include "attention/schedule.h"

namespace flash_ck {

// A tile of queries against its keys. With packed GQA, the tile's rows are (query, head) pairs. A query that
// has its own list of keys shares its tile with no other.
template <class Config>
struct ForwardWork {
  static constexpr int kTileQueries = Config::kIndexed ? 1 : Config::kQueries / Config::kPackedHeads;
  static constexpr bool kMayBeWhole = Config::kSplit && Config::kHeadDim <= kNarrowHeadDim;

  Sequence sequence;
  Band band;
  int head, kv_head;
  int split, splits;
  int first_query;
  int gap;           // the queries that a folded tile leaves out between its halves
  int first_output;  // the token of `out` that query 0 goes to
  Walk<Config::kListed> walk;
  If<Config::kListed, Range> live_by_step;
  If<Config::kListed, PartialSteps::Found> first_step;
  If<Config::kIndexed, ChosenKeys> chosen;

  DEVICE bool exists() const { return u32(first_query) < u32(sequence.queries.capacity); }
  // Whether a kernel for splits has all of the keys after all, and so the results themselves.
  DEVICE bool is_whole(const AttentionParams& params) const {
    return kMayBeWhole && splits == 1 && params.whole.out.data;
  }
  // What the queries of this row's half of the tile count from.
  DEVICE int first_query_for(u32 row) const {
    return Config::kMayFold && row >= Config::kQueries / 2 ? first_query + gap : first_query;
  }
  DEVICE Range queries_of_rows(u32 first, u32 count) const {
    const u32 last = first + count - 1;
    return {first_query_for(first) + int(first / Config::kPackedHeads),
            first_query_for(last) + int(last / Config::kPackedHeads) + 1};
  }

  // The steps that are of any use to these queries.
  DEVICE Range steps_of(Range queries) const {
    if constexpr (Config::kIndexed) return queries.begin == first_query ? walk.steps : Range{};
    const Range tiles = band.keys_of(queries).tiles(Config::kKeys);
    return Config::kListed && !tiles.empty() ? walk.steps : walk.steps & tiles;
  }
  // The keys that may be read.
  DEVICE Range wanted_keys() const {
    if constexpr (Config::kIndexed) return chosen.visible;
    return band.live_keys();
  }
  // The live keys, numbered as if the walk's tiles lay side by side. Only its first and its last can hold dead ones.
  DEVICE Range live_keys_by_step() const {
    if constexpr (Config::kListed) return live_by_step;
    return band.live_keys();
  }

  static DEVICE ForwardWork find(const AttentionParams& params, u32 index) {
    // Requests of like lengths end together without being cut up so finely. The items that are left over have no work.
    const bool alike = Config::kSplit && params.splits_if_alike && lengths_are_alike(params.keys, params.batch);
    ForwardWork work{};
    work.splits = alike ? params.splits_if_alike : params.splits;
    if (alike && index >= u32(params.work_items) / params.splits * work.splits) return work;

    const u32 head_groups = params.heads / Config::kPackedHeads, heads = head_groups * work.splits;
    // A launch for a batch's short sequences has one tile for each, and so need not search.
    const bool one_tile = params.max_queries <= kTileQueries;
    Item item = one_tile ? Item{int(index / heads) - 1, int(index % heads), 0, 1}
                         : find_item<Config::kXcds>(params.queries, params.batch, heads, sweeps_of(params),
                                                    kTileQueries, index, params.batch_first);
    const bool queues = !Config::kPersistent || params.work_items > block_count();
    if (Config::kFewQueries && !alike && queues && (one_tile || !params.queries.offsets) && params.keys.used)
      item.sequence =
          longest_first(params.batch, item.sequence, item.sequence, [&](int i) { return params.keys.used[i]; });
    work.sequence = find_sequence<Config::kPaged, Config::kPaddedPages>(params, item.sequence);
    work.band = Band::of(params, work.sequence);
    work.split = work.splits == 1 ? 0 : item.head / head_groups;
    const int head_group = item.head - work.split * head_groups;
    work.head = head_group * Config::kPackedHeads;
    work.kv_head = head_groups == params.kv_heads ? head_group : u32(work.head) / (u32(params.heads) / params.kv_heads);
    const SequenceLists lists(params, params.queries, item.sequence, head_group, kTileQueries);
    int tile = item.tiles - 1 - item.tile;  // last first: under a causal mask it is the longest
    if constexpr (Config::kListed) tile = lists.tile_of(item, tile);
    // Under a causal mask, one round of tiles lasts as long as the last. Folded, each has an early half and a late one.
    const bool folds = Config::kMayFold && !queues && params.window_left < 0 && params.window_right >= 0;
    if (folds) work.gap = (item.tiles - 1 - tile) * kTileQueries;
    work.first_query = serves(params, work.sequence) ? tile * (folds ? kTileQueries / 2 : kTileQueries) : -1;
    work.first_output = one_tile && Config::kSplit && !work.is_whole(params) ? (item.sequence + 1) * params.max_queries
                                                                             : work.sequence.queries.first;
    Range keys = work.band.keys_of({work.first_query, work.first_query + work.gap + kTileQueries});
    if constexpr (Config::kIndexed) {
      work.chosen = {work.sequence.queries.template token<const int>(params.indices, 0, work.first_query), params.topk,
                     keys};
      keys = {0, keys.empty() ? 0 : params.topk};
    }
    work.walk.steps = keys.tiles(Config::kKeys);
    if constexpr (Config::kListed) {
      if (!work.exists()) return work;
      work.walk = lists.walk(tile, work.walk.steps);
    }
    if constexpr (Config::kSplit) work.walk.steps = part_of(work.walk.steps, work.split, work.splits);
    if constexpr (Config::kListed) {
      const Range steps = work.walk.steps, live = work.band.live_keys();
      const int lowest = work.walk.entries(params.lists, steps.begin),
                highest = work.walk.entries(params.lists, steps.end - 1);
      auto skipped = [&](int step, int held) { return (work.walk.visit(step, held).tile - step) * Config::kKeys; };
      if (steps.empty()) return work;
      work.live_by_step = {live.begin - skipped(steps.begin, lowest), live.end - skipped(steps.end - 1, highest)};
      work.first_step = PartialSteps::first_of(params.lists, work.walk, highest);
    }
    return work;
  }
};

}  // namespace flash_ck
