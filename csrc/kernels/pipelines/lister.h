// Makes a mask's lists for one tiling, in a few launches. A row is a tile that a pipeline's block owns, and its
// columns are the tiles that the block could step through: queries and keys, or in the backward pass the reverse.
#pragma once

#include "attention/mask.h"
#include "attention/mod_bounds.h"
#include "attention/schedule.h"

namespace flash_ck {

template <class Config>
class Lister {
  using Mask = typename Config::Mask;
  using Function = typename Config::MaskBounds;
  static constexpr bool kForward = !Config::kBackward;
  static constexpr int kHeads = Config::kPackedHeads, kTerms = Function::kTerms;
  static constexpr int kRowTokens = kForward ? Config::kQueries / kHeads : Config::kKeys;
  static constexpr int kColumnTokens = kForward ? Config::kKeys : Config::kQueries;
  // A block's waves hold a tile's scores just as the pipeline's do.
  static constexpr int kWaves = (kForward ? Config::kQueries : Config::kKeys) / Config::kWaveRows;
  using Scores = Fragment<Config::kBlockSize, Config::kWaveRows, kColumnTokens>;
  using Place = If<kForward, QueriesDown<Scores, kHeads>, KeysDown<Scores>>;
  using Bits = MaskBits<Config, Place>;
  using Verdict = Bounds<bool>;  // whether a tile shows all of its scores, and whether any

  static constexpr int kInFlight = 8;  // loads of each lane, in the loops that have nothing else to do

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
    if (lists.stage == kFindExtremes) {
      if (wave < lists.rows)
        find_row_extremes(params, Row::find(params, wave));
      else
        find_column_extremes(params, wave - lists.rows);
    } else if (lists.stage == kClassify) {
      classify(params, Row::find(params, block_index() / lists.parts), block_index() % lists.parts, shared);
    } else if (lists.stage == kCountTurns) {
      count_turns(params, block_index() * kThreads + thread_index());
    } else if (wave < lists.rows) {
      compact(lists, Row::find(params, wave));
    }
  }

 private:
  // One sequence's scores in one head, or in the heads that share a tile.
  struct Plane {
    int number, index;  // the sequence's, and its own among the sequence's planes
    Sequence sequence;
    Band band;
    bool listed;

    static DEVICE Plane find(const Params& params, int number, int index) {
      const Sequence sequence = find_sequence<Config::kPaged>(params, number);
      const int columns = ceil_div((kForward ? sequence.keys : sequence.queries).length, kColumnTokens);
      const bool listed = serves(params, sequence) && columns <= params.lists.capacity;
      return {number, index, sequence, Band::of(params, sequence), listed};
    }

    DEVICE int head() const { return index * kHeads; }
    DEVICE Range live(bool of_queries) const { return {0, of_queries ? band.queries : band.keys}; }
    DEVICE Range row_tokens(int tile) const {
      return Range{tile * kRowTokens, (tile + 1) * kRowTokens} & live(kForward);
    }
    DEVICE Range column_tokens(int tile) const { return {tile * kColumnTokens, (tile + 1) * kColumnTokens}; }
    DEVICE Extremes* column_extremes(const TileLists& lists, int column) const {
      return lists.extremes + (lists.rows + (i64(number) * lists.planes + index) * lists.capacity + column) * kTerms;
    }
  };

  struct Row : Plane {
    int row, tile;
    Range columns;  // of the band

    static DEVICE Row find(const Params& params, int row) {
      const TileLists& lists = params.lists;
      const Item item =
          find_item<1>(kForward ? params.queries : params.keys, lists.batch, 1, 1, kRowTokens, u32(row) / lists.planes);
      Row found{Plane::find(params, item.sequence, u32(row) % lists.planes), row, item.tile};
      found.listed &= item.tiles > 0;
      const Range tokens = found.row_tokens(item.tile);
      if (found.listed)
        found.columns = (kForward ? found.band.keys_of(tokens) : found.band.queries_of(tokens)).tiles(kColumnTokens);
      return found;
    }

    DEVICE Range tokens() const { return this->row_tokens(tile); }
    DEVICE Extremes* extremes(const TileLists& lists) const { return lists.extremes + i64(row) * kTerms; }
  };

  // Columns are numbered through all planes.
  static DEVICE Plane plane_of_column(const Params& params, u32 column) {
    const u32 plane = column / params.lists.capacity;
    return Plane::find(params, plane / params.lists.planes, plane % params.lists.planes);
  }

  // First stage: a wave finds the extremes of the mask function's terms in one row's or one column's tokens.
  template <bool kOfQueries>
  static DEVICE void find_extremes(const Params& params, const Plane& plane, Range tokens, Extremes* extremes) {
    if constexpr (kTerms > 0) {
      tokens = tokens & plane.live(kOfQueries);
      if (!plane.listed || tokens.empty()) return;
      Bounds<i64> found[kTerms];
      UNROLL
      for (Bounds<i64>& term : found) term = bounds::none<i64>();
      constexpr int kTokens = kOfQueries == kForward ? kRowTokens : kColumnTokens;
      constexpr int kPairs = kTokens * (Function::kReadsHead ? kHeads : 1);
      NO_UNROLL
      for (int first = 0; first < kPairs; first += kInFlight * kWaveSize) {
        UNROLL
        for (int step = 0; step < min(kInFlight, ceil_div(kPairs, kWaveSize)); ++step) {
          const u32 pair = min(first + step * kWaveSize + lane_index(), kPairs - 1);
          const int batch = plane.sequence.batch, head = plane.head() + pair / kTokens;
          const int token = min<int>(tokens.begin + pair % kTokens, tokens.end - 1);
          const Terms<kTerms> terms = kOfQueries ? Function::query_terms(batch, head, token, params.captured)
                                                 : Function::key_terms(batch, head, token, params.captured);
          UNROLL
          for (int i = 0; i < kTerms; ++i) found[i] = bounds::either(found[i], bounds::of(terms.values[i]));
        }
      }
      UNROLL
      for (int i = 0; i < kTerms; ++i) {
        const Bounds<i64> all = reduce_lanes<kWaveSize>(found[i], [](auto a, auto b) { return bounds::either(a, b); });
        if (lane_index() == 0) extremes[i] = {all.least, all.most};
      }
    }
  }

  static DEVICE void find_row_extremes(const Params& params, const Row& row) {
    find_extremes<kForward>(params, row, row.tokens(), row.extremes(params.lists));
  }

  static DEVICE void find_column_extremes(const Params& params, u32 number) {
    const Plane plane = plane_of_column(params, number);
    const int column = number % params.lists.capacity;
    if (plane.number < params.lists.batch)
      find_extremes<!kForward>(params, plane, plane.column_tokens(column), plane.column_extremes(params.lists, column));
  }

  // A thread's verdict on a tile, by the band and the mask function.
  static DEVICE Verdict by_intervals(const Params& params, const Row& row, int column) {
    // The forward pass drops a dead query's results, whatever it saw. A dead key would add to dq.
    const Range interior = kForward ? row.band.keys_of_all(row.tokens())
                                    : row.band.queries_of_all({row.tile * kRowTokens, (row.tile + 1) * kRowTokens});
    const Verdict in_band{interior.contains(row.column_tokens(column)), true};
    const Extremes *of_row = row.extremes(params.lists), *of_column = row.column_extremes(params.lists, column);
    const Extremes *of_queries = kForward ? of_row : of_column, *of_keys = kForward ? of_column : of_row;
    return bounds::bit_and(in_band, Function::visible(of_queries, of_keys, params.captured));
  }

  // A wave's verdict on a tile of `attn_mask`. An axis that is broadcast is read once.
  static DEVICE Verdict by_scanning(const Params& params, const Row& row, int column) {
    constexpr bool kByRuns = Config::kAlignedMask && sizeof(Mask) == 1;
    using Run = If<kByRuns, u64, Mask>;
    constexpr int kRunKeys = sizeof(Run) / sizeof(Mask), kRuns = Config::kKeys / kRunKeys;
    const View& mask = params.mask;
    const Range columns = row.column_tokens(column) & row.live(!kForward);
    const Range queries = kForward ? row.tokens() : columns, wanted = kForward ? columns : row.tokens();
    const Range keys = wanted & Range{0, params.bias_keys};
    Verdict verdict{keys.end == wanted.end, false};
    if (keys.empty()) return verdict;

    const int lines = mask.token ? queries.size() : 1, last_run = ceil_div(keys.size(), kRunKeys) - 1;
    for (int head = row.head(); head < row.head() + (mask.head ? kHeads : 1); ++head) {
      const Mask* origin = row.sequence.queries.template token<const Mask>(mask, head, queries.begin);
      for (int first = 0; first < lines * kRuns && (verdict.least || !verdict.most); first += kInFlight * kWaveSize) {
        bool all = verdict.least, any = verdict.most;
        UNROLL
        for (int step = 0; step < kInFlight; ++step) {
          const u32 i = first + step * kWaveSize + lane_index();
          const int line = min<int>(i / kRuns, lines - 1), key = keys.begin + min<int>(i % kRuns, last_run) * kRunKeys;
          const Run run = *reinterpret_cast<const Run*>(origin + line * mask.token + key * (kByRuns ? 1 : mask.column));
          constexpr u64 kOnes = 0x0101010101010101;
          all &= kByRuns ? ((run - kOnes) & ~run & kOnes << 7) == 0 : run != 0;  // no byte borrows
          any |= run != 0;
        }
        verdict = {!wave_any(!all), wave_any(any)};
      }
    }
    return verdict;
  }

  // The block's verdict on each score of a tile. If the tile is partly hidden, its bits take the first of `slots`.
  static DEVICE int by_elements(const Params& params, const Row& row, int column, Range& slots,
                                Verdict (&waves)[kWaves]) {
    const int wave = wave_index(), first_row = wave * Scores::kRows, first = row.tile * kRowTokens;
    Place place;
    if constexpr (kForward)
      place = {first, row.head(), first_row, column * kColumnTokens};
    else
      place = {column * kColumnTokens, row.head(), first + first_row};
    typename Bits::Bits bits = 0, dead = 0;
    UNROLL
    for (int block = 0; block < Scores::kColumnBlocks; ++block)
      bits |= Bits::test(params, row.sequence, row.band, place, block);
    if constexpr (kForward)
      Scores::for_each([&](int r, int c) { dead |= place.query(r) < row.band.queries ? 0 : Bits::bit(r, c); });

    const Verdict own{!wave_any((bits | dead) != Bits::kAll), wave_any((bits & ~dead) != 0)};
    if (lane_index() == 0) waves[wave] = own;
    block_sync();
    const Verdict other = waves[min(lane_index(), kWaves - 1)];
    if (!wave_any(other.most)) return kNoEntry;
    if (!wave_any(!other.least)) return Visit{column, Visit::kShown}.entry();
    if (slots.empty()) return Visit{column, Visit::kUntested}.entry();
    *Bits::kept(params.lists, row.row, slots.begin, first_row) = bits;
    return Visit{column, slots.begin++}.entry();
  }

  // Second stage: writes each column's entry at the column's own place. The blocks of a row take its columns in turn,
  // which shares out those that are dear.
  static DEVICE void classify(const Params& params, const Row& row, int part, Shared& shared) {
    const int parts = params.lists.parts, thread = thread_index();
    Range slots = part_of({1, params.lists.slots + 1}, part, parts);
    u32 tested = 0;
    for (int first = row.columns.begin + part; first < row.columns.end; first += parts * kThreads) {
      const int count = min(ceil_div(row.columns.end - first, parts), kThreads), column = first + thread * parts;
      shared.columns[thread] = thread < count ? by_intervals(params, row, column) : Verdict{};
      block_sync();
      if constexpr (kPresent<Mask>) {
        for (int i = wave_index(); i < count; i += kWaves) {
          const Verdict so_far = shared.columns[i];
          if (!so_far.most) continue;
          const Verdict scanned = by_scanning(params, row, first + i * parts);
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
          const int found = by_elements(params, row, first + i * parts, slots, shared.waves[tested++ % 2]);
          if (thread == i) entry = found;
        }
      }
      if (thread < count) ListRow::at(params.lists, row.row)->entries()[column] = entry;
      block_sync();
    }
  }

  // For a deterministic backward pass: a thread goes down a column, and gives each row the number of visits before it.
  static DEVICE void count_turns(const Params& params, u32 number) {
    const TileLists& lists = params.lists;
    const Plane plane = plane_of_column(params, number);
    const int column = number % lists.capacity;
    if (kForward || plane.number >= lists.batch || !plane.listed) return;
    const Range tiles = plane.band.keys_of(plane.column_tokens(column)).tiles(kRowTokens);
    const int slot = first_slot(params.keys, lists.batch, plane.number, kRowTokens);
    auto row = [&](int tile) { return (slot + tile) * lists.planes + plane.index; };
    for (int first = tiles.begin, turn = 0; first < tiles.end; first += kInFlight) {
      int entries[kInFlight];
      UNROLL
      for (int i = 0; i < kInFlight; ++i)
        entries[i] = ListRow::at(lists, row(min(first + i, tiles.end - 1)))->entries()[column];
      UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < tiles.end && entries[i] != kNoEntry)
          lists.turns[row(first + i) * lists.capacity + column] = turn++;
      }
    }
  }

  // Last stage: a wave closes up a row's entries.
  static DEVICE void compact(const TileLists& lists, const Row& row) {
    ListRow& list = *ListRow::at(lists, row.row);
    int count = 0;
    for (int first = row.columns.begin; first < row.columns.end; first += kInFlight * kWaveSize) {
      int entries[kInFlight];
      UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int column = first + i * kWaveSize + lane_index();
        entries[i] = column < row.columns.end ? list.entries()[column] : kNoEntry;
      }
      UNROLL
      for (const int entry : entries) {
        const u64 visited = ballot(entry != kNoEntry);
        if (entry != kNoEntry) list.entries()[count + count_bits(visited & ((1ull << lane_index()) - 1))] = entry;
        count += count_bits(visited);
      }
    }
    if (lane_index() == 0) list = {count, row.listed ? row.number : ListRow::kNoOwner};
  }
};

}  // namespace flash_ck
