// Where TMA finds the forward pass's keys and values.
#pragma once

#include "attention/forward_work.h"
#include "pipelines/hopper/roles.h"

namespace flash_ck {

// A tile is one piece to TMA, or with pages, one for each of several lanes.
template <class Config>
class KeyPieces {
  static constexpr int kKeys = Config::kKeys, kPieceKeys = Config::kPieceKeys;
  static constexpr bool kOnce = Config::kFewQueries && Config::kHeadDim <= kNarrowHeadDim;  // MLA's tiles share keys

 public:
  struct Piece {
    int entry, token;
  };

  DEVICE KeyPieces(const HopperParams& params, const ForwardWork<Config>& work, Range steps)
      : params_(params),
        first_{wave_uniform(work.sequence.keys.entry), wave_uniform(work.sequence.keys.first)},
        head_(wave_uniform(work.kv_head)),
        row_(Config::kPaged ? lane_index() * kPieceKeys : 0),
        wanted_(work.band.live_keys() & Range{steps.begin * kKeys, Config::kListed ? kUnlimited : steps.end * kKeys}),
        walker_(params.attention.lists, work.walk) {}

  DEVICE Piece find(int step) {
    const int key = walker_.take(step).tile * kKeys + row_;
    if constexpr (!Config::kPaged) return {first_.entry, first_.token + key};
    // A page that does not exist reads as zeros, and stands in for those with no live key.
    if (row_ >= kKeys || (wanted_ & Range{key, key + kPieceKeys}).empty()) return {-1, 0};
    const PageSlot found = find_page(params_.attention.cache, first_.entry, key);
    return {found.page, int(found.slot)};
  }

  // The first kValuePanels of a tile of keys are the values', if they are shared.
  template <int kValuePanels = 0, class Tile, int kStages>
  DEVICE void load(Tile (&stages)[kStages], Channel<kStages>& channel, const TensorMap& map, Piece piece,
                   u32 count) const {
    Barrier& full = channel.reserve(count, Config::kFewQueries ? params_.attention.idle_stages : 0);
    if (elected()) full.arrive_expecting(sizeof(Tile));
    load<kValuePanels>(stages[channel.stage(count)], full, map, piece);
  }
  // For a barrier that already expects it.
  template <int kValuePanels = 0, class Tile>
  DEVICE void load(Tile& tile, Barrier& full, const TensorMap& map, Piece piece) const {
    // A branch for each piece would take longer than TMA does. But each one held takes two of the producer's few
    // registers; five are a tile of 80 keys in pages of 16.
    constexpr int kPieces = kKeys / kPieceKeys, kTogether = min(kPieces, 5);
    UNROLL
    for (int first = 0; first < kPieces; first += kTogether) {
      Piece pieces[kTogether];
      const int count = min(kTogether, kPieces - first);
      UNROLL
      for (int i = 0; i < count; ++i)
        pieces[i] =
            Config::kPaged ? Piece{from_lane(piece.entry, first + i), from_lane(piece.token, first + i)} : piece;
      if (!elected()) continue;
      UNROLL
      for (int i = 0; i < count; ++i) {
        const auto [entry, token] = pieces[i];
        const int row = (first + i) * kPieceKeys;
        tile.template load<0, kValuePanels, kOnce>(params_.v, full, head_, token, entry, row);
        tile.template load<kValuePanels, Tile::kPanels, kOnce>(map, full, head_, token, entry, row);
      }
    }
  }

 private:
  const HopperParams& params_;
  Piece first_;
  int head_, row_;
  Range wanted_;
  Walker<Config::kListed> walker_;
};

// Has TMA bring an item's queries.
template <class Config, class Tile>
DEVICE void load_queries(const HopperParams& params, const ForwardWork<Config>& work, Tile& tile, Barrier& full) {
  if (!elected()) return;
  const Span& span = work.sequence.queries;
  full.arrive_expecting(sizeof(Tile) / Config::kQueries * work.kTileQueries * Config::kPackedHeads);
  constexpr int kBoxRows = Config::kQueries / (1 + Config::kMayFold);
  UNROLL
  for (int row = 0; row < Config::kQueries; row += kBoxRows)
    tile.load(params.q, full, work.head, span.first + work.queries_of_rows(row, 1).begin, span.entry, row);
}

}  // namespace flash_ck
