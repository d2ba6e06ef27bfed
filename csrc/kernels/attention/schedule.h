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
DEVICE Item deal(u32 item, u32 heads, u32 tiles, Sweeps sweeps) {
  // A short sequence, or a small call, would spend long on the divisions.
  if (kXcds == 1 && tiles == 1) return {0, int(item), 0, 1};
  const u32 most = sweeps.heads, first_head = heads <= most ? 0 : min<u32>(item / tiles / most * most, sweeps.last);
  const u32 width = min(first_head == sweeps.last ? heads : most, heads - first_head), rest = item - first_head * tiles;
  u32 head = rest % width;
  if (kXcds > 1 && width % kXcds == 0) head = head % kXcds * (width / kXcds) + head / kXcds;
  return {0, int(first_head + head), int(rest / width), int(tiles)};
}

// All lanes of a wave call this together. `batch_first` puts one head's batch entries side by side.
template <int kXcds>
DEVICE Item find_item(const Sequences& side, int batch, int heads, Sweeps sweeps, int tile_tokens, u32 item,
                      bool batch_first = false) {
  if (!side.offsets) {
    const Item dealt = deal<kXcds>(item, batch * heads, dense_slots(side.tokens, tile_tokens), sweeps);
    if (batch == 1) return dealt;
    const u32 minor = batch_first ? batch : heads, high = dealt.head / minor, low = dealt.head % minor;
    return {int(batch_first ? low : high), int(batch_first ? high : low), dealt.tile, dealt.tiles};
  }
  const int slot = item / heads, sequence = sequence_of_slot(side, batch, slot, tile_tokens);
  const Range slots{first_slot(side, batch, sequence, tile_tokens), first_slot(side, batch, sequence + 1, tile_tokens)};
  if (!slots.contains(slot)) return {sequence, 0, 0, 0};  // the offsets are out of order
  const Item dealt = deal<kXcds>(item - slots.begin * heads, heads, slots.size(), sweeps);
  return {sequence, dealt.head, dealt.tile, dealt.tiles};
}

// The item that follows the last one of this sequence and head, or of any that is dealt in the same sweep.
DEVICE u32 end_of_sweep(const Sequences& side, int batch, const Progress& order, int sequence, u32 head) {
  auto heads_through = [&](u32 own, u32 heads) {
    return own >= order.sweeps.last ? heads : min(own - own % order.sweeps.heads + order.sweeps.heads, heads);
  };
  if (!side.offsets)
    return heads_through(sequence * order.heads + head, batch * order.heads) *
           dense_slots(side.tokens, order.tile_tokens);
  const u32 first = first_slot(side, batch, sequence, order.tile_tokens),
            slots = first_slot(side, batch, sequence + 1, order.tile_tokens) - first;
  return first * order.heads + heads_through(head, order.heads) * slots;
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
    for (int i = 0; i < kLaneEntries; ++i) {
      if (i * kWaveSize >= count) break;
      at_least += wave_count(ratings[i] >= (found | bit));
    }
    if (at_least > rank) found |= bit;
  }
  return found % kMost;
}

// Whether no sequence has an eighth more keys than the mean.
DEVICE bool lengths_are_alike(const Sequences& keys, int batch) {
  float longest = 0, total = 0;
  constexpr int kInFlight = 4;  // each load goes all the way to memory
  NO_UNROLL
  for (int first = lane_index(); first < batch; first += kInFlight * kWaveSize) {
    UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int entry = first + i * kWaveSize;
      const float length = keys.used[min(entry, batch - 1)];
      longest = max_number(longest, length);
      total += entry < batch ? length : 0;
    }
  }
  return wave_any(max_lanes<kWaveSize>(longest) * batch <= sum_lanes<kWaveSize>(total) * 1.125f);
}

// One of `parts` nearly equal parts.
DEVICE Range part_of(Range whole, u32 part, u32 parts) {
  const u32 size = whole.size() / parts, larger = whole.size() % parts;
  const int begin = whole.begin + part * size + min(part, larger);
  return {begin, int(begin + size + (part < larger))};
}

DEVICE Sweeps sweeps_of(const AttentionParams& params) { return {params.heads_per_sweep, params.last_sweep}; }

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

}  // namespace flash_ck
