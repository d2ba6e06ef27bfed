// The tiles that a lister sorts. A row is a tile that a pipeline's block owns, and its columns are the tiles that the
// block could step through: queries and keys, or in the backward pass the reverse.
#pragma once

#include "attention/schedule.h"

namespace flash_ck {

// A tile of queries or of keys in one plane, which is one sequence's scores in a head or a pack of heads.
template <class Config, bool kOfQueries>
struct ListerLine {
  static constexpr bool kIsRow = kOfQueries != Config::kBackward;
  static constexpr int kTokens = kOfQueries ? Config::kQueries / Config::kPackedHeads : Config::kKeys;
  using Across = ListerLine<Config, !kOfQueries>;

  Sequence sequence;
  Band band;
  int owner, plane, tile;
  int number;  // among all rows, or all columns
  bool listed;

  // All lanes of a wave call this together.
  static DEVICE ListerLine find(const AttentionParams& params, u32 number) {
    const TileLists& lists = params.lists;
    const Item item = find_item<1>(side(params), lists.batch, 1, {1}, kTokens, number / lists.planes);
    const Sequence sequence = find_sequence<Config::kPaged>(params, item.sequence);
    const int columns = Config::kBackward ? ceil_div(sequence.queries.length, Config::kQueries)
                                          : ceil_div(sequence.keys.length, Config::kKeys);
    const bool listed = item.tiles > 0 && serves(params, sequence) && columns <= lists.capacity;
    return {sequence, Band::of(params, sequence), item.sequence, int(number % lists.planes), item.tile, int(number),
            listed};
  }

  // The line of this plane's other side that has this tile.
  DEVICE Across across(const AttentionParams& params, int other) const {
    const int slot = first_slot(Across::side(params), params.lists.batch, owner, Across::kTokens) + other;
    return {sequence, band, owner, plane, other, slot * params.lists.planes + plane, listed};
  }

  DEVICE int head() const { return plane * Config::kPackedHeads; }
  DEVICE Range tokens() const { return {tile * kTokens, (tile + 1) * kTokens}; }
  DEVICE Range live_tokens() const { return tokens() & Range{0, kOfQueries ? band.queries : band.keys}; }
  // The tiles of the other side that the band lets it meet.
  DEVICE Range crossing() const {
    if (!listed) return {};
    return (kOfQueries ? band.keys_of(tokens()) : band.queries_of(tokens())).tiles(Across::kTokens);
  }
  DEVICE Extremes* extremes(const TileLists& lists) const {
    return lists.extremes + (i64(number) + (kIsRow ? 0 : lists.rows)) * Config::MaskBounds::kTerms;
  }

  static DEVICE Sequences side(const AttentionParams& params) {
    if constexpr (kOfQueries) return params.queries;
    return {Config::kPaged ? nullptr : params.keys.offsets, nullptr, params.keys.tokens};
  }
};

}  // namespace flash_ck
