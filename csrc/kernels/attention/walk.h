// The tiles that a block steps through. The band's are a range. Under a mask they are a list, which
// pipelines/lister.h makes: it leaves out the tiles that are hidden, and tells which of the rest hide nothing.
#pragma once

#include "tile/wave.h"

namespace flash_ck {

// One step of a walk.
struct Visit {
  static constexpr int kShown = 0;                    // every score of the tile is visible
  static constexpr int kUntested = kMaxBitSlots + 1;  // there was no room to keep its bits

  int tile;
  int slot;  // one of those; or the place of its bits among its row's, counted from 1

  // As a list holds it.
  DEVICE int entry() const { return tile << kSlotBits | slot; }
  static DEVICE Visit of(int entry) { return {entry >> kSlotBits, entry & kUntested}; }
};
constexpr int kNoEntry = -(1 << kSlotBits);  // tile -1, which has no live token

// The lists have a row for each tile that a block may own, in each batch entry and head that the mask tells apart.
struct ListRow {
  static constexpr int kNoOwner = -2;

  int count;
  int owner;  // the sequence that the list is for. One that is longer than its hint said has none

  static DEVICE ListRow* at(const TileLists& lists, int row) {
    return reinterpret_cast<ListRow*>(lists.entries + u32(row) * u32(list_words(lists.capacity)));
  }
  DEVICE int* entries() { return reinterpret_cast<int*>(this + 1); }
};
static_assert(sizeof(ListRow) == 4 * list_words(0));

// Pipelines take the steps last first. Without a list, a step is a tile.
template <bool kListed>
struct Walk {
  Range steps;

  DEVICE int entries(const TileLists&, int) const { return 0; }
  DEVICE int entries_after(const TileLists&, int, int) const { return 0; }
  DEVICE Visit visit(int step, int) const { return {step, Visit::kUntested}; }
  DEVICE Walk uniform() const { return {wave_uniform(steps)}; }
};

template <>
struct Walk<true> {
  Range steps;
  int row;  // -1 if it has no list after all

  // Only the owner reads a list: offsets that are out of order may bring two sequences to one row.
  static DEVICE Walk of(const TileLists& lists, int row, int sequence, Range band) {
    if (lists.capacity == 0 || band.empty()) return {band, -1};
    const int count = ListRow::at(lists, row)->count, owner = ListRow::at(lists, row)->owner;
    if (owner != sequence) return {band, -1};
    return {{0, count}, row};
  }

  // A wave holds the entries round a step, one in each lane.
  DEVICE int entries(const TileLists& lists, int step) const {
    const int own = (step & -kWaveSize) + lane_index();
    return row >= 0 && steps.contains(own) ? ListRow::at(lists, row)->entries()[own] : kNoEntry;
  }
  // Those for the step after this one, whose load starts a step before it is needed.
  DEVICE int entries_after(const TileLists& lists, int step, int held) const {
    return rarely(step % kWaveSize == 0) ? entries(lists, step - 1) : held;
  }
  DEVICE Visit visit(int step, int held) const {
    const int entry = from_lane(held, step & (kWaveSize - 1));
    return row < 0 ? Visit{step, Visit::kUntested} : Visit::of(entry);
  }

  DEVICE Walk uniform() const { return {wave_uniform(steps), wave_uniform(row)}; }
};

// Takes a walk's steps one by one. It may go on past the end.
template <bool kListed>
class Walker {
 public:
  DEVICE Walker(const TileLists& lists, const Walk<kListed>& walk)
      : lists_(lists), walk_(walk), held_(walk.entries(lists, walk.steps.end - 1)) {}

  DEVICE Visit take(int step) {
    const Visit visit = walk_.visit(step, held_);
    held_ = walk_.entries_after(lists_, step, held_);
    return visit;
  }

 private:
  const TileLists& lists_;
  Walk<kListed> walk_;
  int held_;
};

// Picks out the steps that may need their bits. It costs the others one test, where a Walker takes a dozen
// instructions.
class PartialSteps {
 public:
  struct Found {
    Visit visit;
    int shown_from;  // the steps from here up to that one hide nothing
  };

  // Of a walk's first step, which would otherwise wait for its entries.
  static DEVICE Found first_of(const TileLists& lists, const Walk<true>& walk, int held) {
    return find(lists, walk, walk.steps.end - 1, held, false);
  }

  // With `all`, it picks out every step.
  DEVICE PartialSteps(const TileLists& lists, const Walk<true>& walk, const Found& first, bool all)
      : lists_(lists),
        walk_(walk.uniform()),
        all_(all),
        held_(walk_.entries(lists, after(first) - 1)),
        shown_from_(walk_.steps.end) {}

  DEVICE bool has(int step) const { return step < shown_from_; }
  DEVICE int lowest() const { return walk_.steps.begin; }
  DEVICE int shown_from() const { return shown_from_; }
  // Each step that it has must be taken.
  DEVICE Visit take(int step, const Found& first) {
    const Found found =
        step == walk_.steps.end - 1 ? Found{first.visit, after(first)} : find(lists_, walk_, step, held_, all_);
    shown_from_ = wave_uniform(found.shown_from);
    return {wave_uniform(found.visit.tile), wave_uniform(found.visit.slot)};
  }
  DEVICE int row() const { return walk_.row; }

 private:
  static constexpr int kMostLoads = 3;  // of further entries, each of which is waited for

  DEVICE int after(const Found& first) const { return all_ ? walk_.steps.end - 1 : first.shown_from; }

  // `held` are the entries round this step, and become those round the next that is to be taken.
  static DEVICE Found find(const TileLists& lists, const Walk<true>& walk, int step, int& held, bool all) {
    Found found{walk.visit(step, held), step};
    NO_UNROLL
    for (int loads = 0; found.shown_from > walk.steps.begin; ++loads) {
      held = walk.entries_after(lists, found.shown_from, held);
      if (all || walk.row < 0 || loads == kMostLoads) break;
      const int first = (found.shown_from - 1) & -kWaveSize;
      u64 partial = ballot((first + lane_index() < found.shown_from) & (Visit::of(held).slot != Visit::kShown));
      UNROLL
      for (int shift = 1; shift < kWaveSize; shift *= 2) partial |= partial >> shift;
      found.shown_from = first + count_bits(partial);
      if (partial) break;
    }
    return found;
  }

  const TileLists& lists_;
  Walk<true> walk_;
  bool all_;
  int held_, shown_from_;
};

}  // namespace flash_ck
