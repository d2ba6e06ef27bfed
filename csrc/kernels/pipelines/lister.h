// Makes a mask's lists for one tiling, in a launch for each ListerStage.
#pragma once

#include "pipelines/lister_verdicts.h"

namespace flash_ck {

template <class Config>
class Lister {
  using Verdicts = TileVerdicts<Config>;
  using Row = ListerLine<Config, !Config::kBackward>;
  using Column = typename Row::Across;
  static constexpr int kWaves = (Config::kBackward ? Config::kKeys : Config::kQueries) / Config::kWaveRows;

 public:
  using Params = AttentionParams;
  static constexpr int kThreads = kWaves * kWaveSize, kOccupancy = Config::kOccupancy;
  struct Shared {
    Verdict columns[kThreads];
    Verdict waves[2][kWaves];
  };

  static DEVICE void run(const Params& params, Shared& shared) {
    const TileLists& lists = params.lists;
    const int wave = block_index() * kWaves + wave_index();
    if (lists.stage == kClassify || lists.stage == kClassifyAndCompact) {
      const Row row = Row::find(params, block_index() / lists.parts);
      classify(params, row, block_index() % lists.parts, shared);
      if (lists.stage == kClassifyAndCompact && wave_index() == 0) compact(lists, row);
    } else if (lists.stage == kCountTurns) {
      if (Config::kBackward && wave < lists.columns) count_turns(params, Column::find(params, wave));
    } else if (wave < lists.rows) {
      const Row row = Row::find(params, wave);
      lists.stage == kCompact ? compact(lists, row) : Verdicts::find_extremes(params, row);
    } else if (lists.stage == kFindExtremes && wave - lists.rows < lists.columns) {
      Verdicts::find_extremes(params, Column::find(params, wave - lists.rows));
    }
  }

 private:
  // Gives `judge(queries, keys)` of one of a row's tiles.
  template <class Judge>
  static DEVICE Verdict at(const Params& params, const Row& row, int column, Judge judge) {
    if constexpr (Config::kBackward)
      return judge(row.across(params, column), row);
    else
      return judge(row, row.across(params, column));
  }

  // The block tests each score of a tile, and gives its entry. If it is partial, its bits take the first of `slots`.
  static DEVICE int test(const Params& params, const Row& row, int column, Range& slots, Verdict (&waves)[kWaves]) {
    const int wave = wave_index(), first_row = wave * Config::kWaveRows;
    typename Verdicts::Bits::Bits bits;
    const Verdict own = at(params, row, column, [&](const auto& queries, const auto& keys) {
      return Verdicts::by_elements(params, queries, keys, first_row, bits);
    });
    if (lane_index() == 0) waves[wave] = own;
    block_sync();
    const Verdict other = waves[min(lane_index(), kWaves - 1)];
    if (!wave_any(other.most)) return kNoEntry;
    if (!wave_any(!other.least)) return Visit{column, Visit::kShown}.entry();
    if (slots.empty()) return Visit{column, Visit::kUntested}.entry();
    *Verdicts::Bits::kept(params.lists, row.number, slots.begin, first_row) = bits;
    return Visit{column, slots.begin++}.entry();
  }

  // Writes each column's entry at the column's own place. The blocks of a row take its columns in turn,
  // which shares out those that are dear.
  static DEVICE void classify(const Params& params, const Row& row, int part, Shared& shared) {
    const int parts = params.lists.parts, thread = thread_index();
    Range slots = part_of({1, params.lists.slots + 1}, part, parts);
    const Range columns = row.crossing();
    auto by_intervals = [&](const auto& queries, const auto& keys) {
      return Verdicts::by_intervals(params, queries, keys);
    };
    u32 tested = 0;
    for (int first = columns.begin + part; first < columns.end; first += parts * kThreads) {
      const int count = min(ceil_div(columns.end - first, parts), kThreads), column = first + thread * parts;
      shared.columns[thread] = thread < count ? at(params, row, column, by_intervals) : Verdict{};
      block_sync();
      if constexpr (kPresent<typename Config::Mask>) {
        for (int i = wave_index(); i < count; i += kWaves) {
          const Verdict so_far = shared.columns[i];
          if (!so_far.most) continue;
          const Verdict scanned = at(params, row, first + i * parts, [&](const auto& queries, const auto& keys) {
            return Verdicts::by_scanning(params, queries, keys);
          });
          wave_sync();
          if (lane_index() == 0) shared.columns[i] = bounds::bit_and(so_far, scanned);
        }
        block_sync();
      }
      int entry = shared.columns[thread].most ? Visit{column, Visit::kShown}.entry() : kNoEntry;
      for (int base = 0; base < count; base += kWaveSize) {
        for (u64 doubtful = ballot(!shared.columns[base + lane_index()].is_point()); doubtful;
             doubtful &= doubtful - 1) {
          const int i = base + count_bits(~doubtful & (doubtful - 1));
          const int found = test(params, row, first + i * parts, slots, shared.waves[tested++ % 2]);
          if (thread == i) entry = found;
        }
      }
      if (thread < count) ListRow::at(params.lists, row.number)->entries()[column] = entry;
      block_sync();
    }
  }

  // For a deterministic backward pass: a wave goes down a column, and gives each row the number of visits before it.
  static DEVICE void count_turns(const Params& params, const Column& column) {
    const TileLists& lists = params.lists;
    const Range tiles = column.crossing();
    for (int first = tiles.begin, turn = 0; first < tiles.end; first += kWaveSize) {
      const int tile = first + lane_index(), row = column.across(params, tile).number;
      const bool visits = tile < tiles.end && ListRow::at(lists, row)->entries()[column.tile] != kNoEntry;
      const int own = count_off(visits, turn);
      if (visits) lists.turns[row * lists.capacity + column.tile] = own;
    }
  }

  // Numbers the lanes that have the condition, from `count` on, and adds them to it.
  static DEVICE int count_off(bool condition, int& count) {
    const u64 lanes = ballot(condition);
    const int own = count + count_bits(lanes & ((1ull << lane_index()) - 1));
    count += count_bits(lanes);
    return own;
  }

  // A wave closes up a row's entries.
  static DEVICE void compact(const TileLists& lists, const Row& row) {
    ListRow& list = *ListRow::at(lists, row.number);
    const Range columns = row.crossing();
    int count = 0;
    for (int first = columns.begin; first < columns.end; first += kListerLoads * kWaveSize) {
      int entries[kListerLoads];
      UNROLL
      for (int i = 0; i < kListerLoads; ++i) {
        const int column = first + i * kWaveSize + lane_index();
        entries[i] = column < columns.end ? list.entries()[column] : kNoEntry;
      }
      UNROLL
      for (const int entry : entries) {
        const int place = count_off(entry != kNoEntry, count);
        if (entry != kNoEntry) list.entries()[place] = entry;
      }
    }
    if (lane_index() == 0) list = {count, row.listed ? row.owner : ListRow::kNoOwner};
  }
};

}  // namespace flash_ck
