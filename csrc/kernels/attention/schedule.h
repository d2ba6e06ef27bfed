// Which tile of which head a work item is. Grids are flat: an item is a block, or an iteration of a persistent one.
#pragma once

#include "attention/band.h"
#include "attention/walk.h"

namespace flash_ck {

DEVICE int first_slot(const Sequences& side, int batch, int index, int tile_tokens) {
  return side.offsets ? first_packed_slot(boundary(side, batch, index), index, tile_tokens)
                      : index * dense_slots(side.tokens, tile_tokens);
}

// The sequence that owns a slot. Each lane tries one candidate, so a batch of a thousand takes two rounds of loads.
DEVICE int sequence_of_slot(const Sequences& side, int batch, int slot, int tile_tokens) {
  int index = -1;
  for (int candidates = batch + 2; candidates > 1;) {
    const int step = ceil_div(candidates, kWaveSize), ahead = lane_index() * step;
    const bool reached =
        ahead == 0 || (ahead < candidates && first_slot(side, batch, index + ahead, tile_tokens) <= slot);
    const int skipped = (wave_count(reached) - 1) * step;
    index += skipped;
    candidates = min(step, candidates - skipped);
  }
  return index;
}

struct Item {
  int sequence, head;
  int tile, tiles;  // which of the sequence's tiles, in the order that they are dealt
};

// Items go through the heads in sweeps, few enough for their keys and values to stay in the L2; a sweep deals one tile
// of each of its heads, then the next. Blocks go round-robin to the XCDs, and each XCD gets neighbouring heads.
template <int kXcds>
DEVICE Item deal(u32 item, u32 heads, u32 tiles, u32 heads_per_sweep) {
  const u32 first_head = item / tiles / heads_per_sweep * heads_per_sweep;
  const u32 width = min(heads_per_sweep, heads - first_head), rest = item - first_head * tiles;
  u32 head = rest % width;
  if (kXcds > 1 && width % kXcds == 0) head = head % kXcds * (width / kXcds) + head / kXcds;
  return {0, int(first_head + head), int(rest / width), int(tiles)};
}

// All lanes of a wave call this together. `batch_first` puts one head's batch entries side by side.
template <int kXcds>
DEVICE Item find_item(const Sequences& side, int batch, int heads, int heads_per_sweep, int tile_tokens, u32 item,
                      bool batch_first = false) {
  if (!side.offsets) {
    const Item dealt = deal<kXcds>(item, batch * heads, dense_slots(side.tokens, tile_tokens), heads_per_sweep);
    const u32 minor = batch_first ? batch : heads, high = dealt.head / minor, low = dealt.head % minor;
    return {int(batch_first ? low : high), int(batch_first ? high : low), dealt.tile, dealt.tiles};
  }
  const int slot = item / heads, sequence = sequence_of_slot(side, batch, slot, tile_tokens);
  const Range slots{first_slot(side, batch, sequence, tile_tokens), first_slot(side, batch, sequence + 1, tile_tokens)};
  if (!slots.contains(slot)) return {sequence, 0, 0, 0};  // the offsets are out of order
  const Item dealt = deal<kXcds>(item - slots.begin * heads, heads, slots.size(), heads_per_sweep);
  return {sequence, dealt.head, dealt.tile, dealt.tiles};
}

// Which of so many pieces of work has the rank-th greatest `length(piece)`, to within an eighth. Taken in that order,
// they end together. If there are hundreds, they even out anyway, and this gives `otherwise`.
template <class Length>
DEVICE int longest_first(int count, int rank, int otherwise, Length length) {
  constexpr int kIndexBits = 8, kMost = 1 << kIndexBits, kLaneEntries = kMost / kWaveSize;
  if (count > kMost || count == 1 || u32(rank) >= u32(count)) return otherwise;
  // A length's exponent and three bits of its mantissa, then the entry, so that no two are equal.
  int ratings[kLaneEntries];
  UNROLL
  for (int i = 0; i < kLaneEntries; ++i) {
    const int entry = i * kWaveSize + lane_index();
    const int size = (bit_cast<int>(float(max(length(min(entry, count - 1)), 1))) - bit_cast<int>(1.0f)) >> 20;
    ratings[i] = entry < count ? size << kIndexBits | entry : -1;
  }
  int found = 0;
  NO_UNROLL
  for (int bit = 0x80 << kIndexBits; bit > 0; bit >>= 1) {
    int at_least = 0;
    UNROLL
    for (const int rating : ratings) at_least += wave_count(rating >= (found | bit));
    if (at_least > rank) found |= bit;
  }
  return found % kMost;
}

// Whether no sequence has an eighth more keys than the mean.
DEVICE bool lengths_are_alike(const Sequences& keys, int batch) {
  float longest = 0, total = 0;
  NO_UNROLL
  for (int entry = lane_index(); entry < batch; entry += kWaveSize) {
    const float length = keys.used[entry];
    longest = max_number(longest, length);
    total += length;
  }
  return wave_any(max_lanes<kWaveSize>(longest) * batch <= sum_lanes<kWaveSize>(total) * 1.125f);
}

// One of `parts` nearly equal parts.
DEVICE Range part_of(Range whole, u32 part, u32 parts) {
  const u32 size = whole.size() / parts, larger = whole.size() % parts;
  const int begin = whole.begin + part * size + min(part, larger);
  return {begin, int(begin + size + (part < larger))};
}

// Sequences of other lengths are another launch's.
DEVICE bool serves(const AttentionParams& params, const Sequence& sequence) {
  return params.min_queries <= sequence.queries.capacity && sequence.queries.capacity <= params.max_queries;
}

// The rows of a mask's lists for one sequence, in one head or pack of heads.
class SequenceLists {
 public:
  DEVICE SequenceLists(const AttentionParams& params, const Sequences& side, int sequence, int head, int tile_tokens)
      : lists_(params.lists), owner_(side.offsets || lists_.batch > 1 ? sequence : 0) {
    first_row_ = first_slot(side, params.batch, owner_, tile_tokens) * lists_.planes + (lists_.planes > 1 ? head : 0);
  }

  // The tile to take at an item's place in the order.
  DEVICE int tile_of(const Item& item, int otherwise) const {
    if (lists_.capacity == 0) return otherwise;
    return longest_first(item.tiles, item.tile, otherwise,
                         [&](int tile) { return ListRow::at(lists_, row(tile))->count; });
  }
  DEVICE Walk<true> walk(int tile, Range band) const { return Walk<true>::of(lists_, row(tile), owner_, band); }

 private:
  DEVICE int row(int tile) const { return first_row_ + tile * lists_.planes; }

  const TileLists& lists_;
  int owner_, first_row_;
};

// A tile of queries against its keys. With packed GQA, the tile's rows are (query, head) pairs.
template <class Config>
struct ForwardWork {
  static constexpr int kTileQueries = Config::kQueries / Config::kPackedHeads;

  Sequence sequence;
  Band band;
  int head, kv_head;
  int split, splits;
  int first_query;
  int first_output;  // the token of `out` that query 0 goes to
  Walk<Config::kListed> walk;
  If<Config::kListed, Range> live_by_step;

  DEVICE bool exists() const { return u32(first_query) < u32(sequence.queries.capacity); }
  DEVICE Range queries_of_rows(u32 first, u32 count) const {
    return {first_query + int(first / Config::kPackedHeads),
            first_query + int((first + count - 1) / Config::kPackedHeads) + 1};
  }

  // The steps that are of any use to these queries.
  DEVICE Range steps_of(Range queries) const {
    const Range tiles = band.keys_of(queries).tiles(Config::kKeys);
    return Config::kListed && !tiles.empty() ? walk.steps : walk.steps & tiles;
  }
  // The live keys, numbered as if the walk's tiles lay side by side. Only its first and its last can hold dead ones.
  DEVICE Range live_keys_by_step() const {
    if constexpr (Config::kListed) return live_by_step;
    return band.live_keys();
  }

  static DEVICE ForwardWork find(const AttentionParams& params, u32 index) {
    // Requests of like lengths end together without being cut up so finely. The items that are left over have no work.
    const bool alike =
        Config::kSplit && Config::kFewQueries && params.splits_if_alike && lengths_are_alike(params.keys, params.batch);
    ForwardWork work{};
    work.splits = alike ? params.splits_if_alike : params.splits;
    if (alike && index >= u32(params.work_items) / params.splits * work.splits) return work;

    const u32 head_groups = params.heads / Config::kPackedHeads, heads = head_groups * work.splits;
    // A launch for a batch's short sequences has one tile for each, and so need not search.
    const bool one_tile = params.max_queries <= kTileQueries;
    Item item = one_tile ? Item{int(index / heads) - 1, int(index % heads), 0, 1}
                         : find_item<Config::kXcds>(params.queries, params.batch, heads, params.heads_per_sweep,
                                                    kTileQueries, index, params.batch_first);
    if (Config::kFewQueries && !alike && (one_tile || !params.queries.offsets) && params.keys.used)
      item.sequence =
          longest_first(params.batch, item.sequence, item.sequence, [&](int i) { return params.keys.used[i]; });
    work.sequence = find_sequence<Config::kPaged>(params, item.sequence);
    work.band = Band::of(params, work.sequence);
    work.head = item.head % head_groups * Config::kPackedHeads;
    work.kv_head = u32(work.head) / (u32(params.heads) / params.kv_heads);
    work.split = item.head / head_groups;
    const SequenceLists lists(params, params.queries, item.sequence, item.head % head_groups, kTileQueries);
    int tile = item.tiles - 1 - item.tile;  // last first: under a causal mask it is the longest
    if constexpr (Config::kListed) tile = lists.tile_of(item, tile);
    work.first_query = serves(params, work.sequence) ? tile * kTileQueries : -1;
    work.first_output =
        one_tile && Config::kSplit ? (item.sequence + 1) * params.max_queries : work.sequence.queries.first;
    work.walk.steps = work.band.keys_of({work.first_query, work.first_query + kTileQueries}).tiles(Config::kKeys);
    if constexpr (Config::kListed) {
      if (!work.exists()) return work;
      work.walk = lists.walk(tile, work.walk.steps);
    }
    if constexpr (Config::kSplit) work.walk.steps = part_of(work.walk.steps, work.split, work.splits);
    if constexpr (Config::kListed) {
      auto skipped = [&](int step) {
        return (work.walk.visit(step, work.walk.entries(params.lists, step)).tile - step) * Config::kKeys;
      };
      const Range steps = work.walk.steps, live = work.band.live_keys();
      if (!steps.empty()) work.live_by_step = {live.begin - skipped(steps.begin), live.end - skipped(steps.end - 1)};
    }
    return work;
  }
};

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
                                               params.heads_per_sweep, Config::kKeys, index, params.batch_first);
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
