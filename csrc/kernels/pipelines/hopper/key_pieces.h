// Where TMA finds the forward pass's keys and values.
#pragma once

#include "attention/forward_work.h"
#include "pipelines/hopper/roles.h"

namespace flash_ck {

// A tile is one piece to TMA, or with pages, one for each of several lanes.
template <class Config>
class KeyPieces {
  static constexpr int kKeys = Config::kKeys;

 public:
  struct Piece {
    int entry, token;
  };

  DEVICE KeyPieces(const HopperParams& params, const ForwardWork<Config>& work, Range steps)
      : params_(params),
        first_{wave_uniform(work.sequence.keys.entry), wave_uniform(work.sequence.keys.first)},
        head_(wave_uniform(work.kv_head)),
        row_(Config::kPaged ? lane_index() * params.keys_per_load : 0),
        wanted_(work.band.live_keys() & Range{steps.begin * kKeys, Config::kListed ? kUnlimited : steps.end * kKeys}),
        walker_(params.attention.lists, work.walk) {}

  DEVICE Piece find(int step) {
    const int key = walker_.take(step).tile * kKeys + row_;
    if constexpr (!Config::kPaged) return {first_.entry, first_.token + key};
    // A page that does not exist reads as zeros, and stands in for those with no live key.
    if (row_ >= kKeys || (wanted_ & Range{key, key + params_.keys_per_load}).empty()) return {-1, 0};
    const PageSlot found = find_page(params_.attention.cache, first_.entry, key);
    return {found.page, int(found.slot)};
  }

  // The first kValuePanels of a tile of keys are the values', if they are shared.
  template <int kValuePanels = 0, class Tile, int kStages>
  DEVICE void load(Tile (&stages)[kStages], Channel<kStages>& channel, const TensorMap& map, Piece piece,
                   u32 count) const {
    Barrier& full = channel.reserve(count);
    if (lane_index() == 0) full.arrive_expecting(sizeof(Tile));
    load<kValuePanels>(stages[channel.stage(count)], full, map, piece);
  }
  // For a barrier that already expects it.
  template <int kValuePanels = 0, class Tile>
  DEVICE void load(Tile& tile, Barrier& full, const TensorMap& map, Piece piece) const {
    if (Config::kPaged ? row_ >= kKeys : lane_index() != 0) return;
    tile.template load<0, kValuePanels>(params_.v, full, head_, piece.token, piece.entry, row_);
    tile.template load<kValuePanels>(map, full, head_, piece.token, piece.entry, row_);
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
  if (lane_index() != 0) return;
  const Span& span = work.sequence.queries;
  full.arrive_expecting(sizeof(Tile) / Config::kQueries * work.kTileQueries * Config::kPackedHeads);
  tile.load(params.q, full, work.head, span.first + work.first_query, span.entry);
}

}  // namespace flash_ck
