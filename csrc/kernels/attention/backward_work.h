// A work item of the backward pass.
#pragma once

#include "attention/schedule.h"

namespace flash_ck {

// The backward pass's walk in each of several query heads. Within a head the last query tile comes first, so that the
// head's blocks, whatever their keys, move in step.
template <class Config>
struct HeadWalks {
  static constexpr bool kListed = Config::kListed;

  Range heads;
  Walk<kListed> first_walk;

  struct Step : Visit {
    int head, index;
    int held;  // the lane's entry, for the step after it

    DEVICE int first_query() const { return tile * Config::kQueries; }
  };

  DEVICE Step first(const TileLists& lists) const { return first_from(lists, heads.begin); }
  DEVICE bool has(Step step) const { return step.head < heads.end; }
  DEVICE Step after(const TileLists& lists, Step step) const {
    if (step.index > first_walk.steps.begin) return at(lists, step.head, step.index - 1, step.held);
    if constexpr (kListed) return first_from(lists, step.head + 1);
    return at(lists, step.head + 1, first_walk.steps.end - 1, 0);
  }

  // Where it ends is not known.
  DEVICE Walk<kListed> walk_of(const TileLists& lists, int head) const {
    Walk<kListed> walk = first_walk;
    if constexpr (kListed) walk = {{walk.steps.begin, kUnlimited}, walk.row + (differ(lists) ? head - heads.begin : 0)};
    return walk;
  }

  DEVICE HeadWalks uniform() const { return {wave_uniform(heads), first_walk.uniform()}; }

 private:
  DEVICE bool differ(const TileLists& lists) const { return lists.planes > 1 && first_walk.row >= 0; }

  DEVICE Step at(const TileLists& lists, int head, int index, int held) const {
    const Walk<kListed> walk = walk_of(lists, head);
    return {walk.visit(index, held), head, index, walk.entries_after(lists, index, held)};
  }

  DEVICE Step first_from(const TileLists& lists, int head) const {
    Walk<kListed> walk = first_walk;
    if constexpr (kListed) {
      NO_UNROLL
      for (; differ(lists) && head < heads.end; ++head) {
        walk = walk_of(lists, head);
        walk.steps.end = wave_uniform(ListRow::at(lists, walk.row)->count);
        if (!walk.steps.empty()) break;
      }
      if (walk.steps.empty() || head >= heads.end) return {Visit::of(kNoEntry), heads.end};
    }
    const int last = walk.steps.end - 1;
    return at(lists, walk.steps.empty() ? heads.end : head, last, walk.entries(lists, last));
  }
};

// A tile of keys against its queries, in each of the query heads that it serves.
template <class Config>
struct BackwardWork {
  using Step = typename HeadWalks<Config>::Step;

  Sequence sequence;
  Band band;
  int kv_head, split;
  int first_key;
  int first_slot;  // of the sequence's queries, in the workspaces
  HeadWalks<Config> steps;

  DEVICE bool exists() const { return u32(first_key) < u32(sequence.keys.capacity); }
  DEVICE Range keys() const { return {first_key, first_key + Config::kKeys}; }

  // All but its tile of keys. `head` numbers the splits of all KV heads.
  static DEVICE BackwardWork of(const AttentionParams& params, int sequence, u32 head) {
    const int group = u32(params.heads) / params.kv_heads;
    BackwardWork work;
    work.sequence = find_sequence<false>(params, sequence);
    work.band = Band::of(params, work.sequence);
    work.kv_head = head / params.splits;
    work.split = head % params.splits;
    work.first_slot = flash_ck::first_slot(params.queries, params.batch, sequence, Config::kQueries);
    const u32 by_queries = query_splits(params);
    work.steps.heads = part_of({work.kv_head * group, (work.kv_head + 1) * group}, work.split / by_queries,
                               params.splits / by_queries);
    return work;
  }

  // Turns to a tile of keys, and to those of these tiles of queries that see it.
  DEVICE void take(int key_tile, Range query_tiles) {
    first_key = key_tile * Config::kKeys;
    steps.first_walk.steps = band.queries_of(keys()).tiles(Config::kQueries) & query_tiles;
  }

  // This split's part of some tiles of queries.
  DEVICE Range share(const AttentionParams& params, Range tiles) const {
    return query_splits(params) == 1 ? tiles : part_of(tiles, u32(split) % query_splits(params), query_splits(params));
  }

  static DEVICE BackwardWork find(const AttentionParams& params, u32 index) {
    const Item item = find_item<Config::kXcds>(params.keys, params.batch, params.kv_heads * params.splits,
                                               sweeps_of(params), Config::kKeys, index, params.batch_first);
    BackwardWork work = of(params, item.sequence, item.head);
    const SequenceLists lists(params, params.keys, item.sequence, work.steps.heads.begin, Config::kKeys);
    // In a deterministic pass, a tile must not start before those that it waits for.
    const int tile = Config::kListed && !Config::kDeterministic ? lists.tile_of(item, item.tile) : item.tile;
    work.take(item.tiles ? tile : -1, {0, kUnlimited});
    Walk<Config::kListed>& walk = work.steps.first_walk;
    if constexpr (!Config::kListed)
      walk.steps = work.share(params, walk.steps);
    else if (work.exists())
      walk = lists.walk(tile, walk.steps);
    return work;
  }

  DEVICE int slot(Step step) const { return first_slot + step.tile; }

  // How many key tiles before this one add to that step's dq.
  DEVICE int turn(const TileLists& lists, Step step) const {
    if constexpr (Config::kListed) {
      if (const int row = steps.walk_of(lists, step.head).row; row >= 0)
        return lists.turns[row * lists.capacity + step.tile];
    }
    const Range keys = band.keys_of({step.first_query(), step.first_query() + Config::kQueries});
    return first_key / Config::kKeys - keys.tiles(Config::kKeys).begin;
  }

 private:
  static DEVICE u32 query_splits(const AttentionParams& params) {
    return kSame<typename Config::Output, float> ? params.query_splits : 1;
  }
};

}  // namespace flash_ck
