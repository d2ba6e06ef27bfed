// The masks beside the band: `attn_mask` and a user's function.
#pragma once

#include "attention/band.h"
#include "attention/mod_math.h"
#include "attention/pairwise.h"
#include "attention/walk.h"

namespace flash_ck {

// Tests a fragment's scores one by one.
template <class Config, class Place>
class ElementMask {
  using Mask = typename Config::Mask;
  using Mods = typename Config::Mods;

 public:
  DEVICE void fetch(const AttentionParams& params, const Sequence& sequence, const Place& place) {
    if constexpr (kPresent<Mask>) tensor_.load(params, params.mask, sequence, place);
  }

  DEVICE bool allows(const AttentionParams& params, const Sequence& sequence, const Place& place, int r, int c) const {
    bool allowed = true;
    if constexpr (kPresent<Mask>) allowed = tensor_.nonzero(r, c);
    if constexpr (Mods::kMask)
      allowed &= Mods::visible(sequence.batch, place.head(r), place.query(r, c), place.key(r, c), params.captured);
    return allowed;
  }

 private:
  If<kPresent<Mask>, PairwiseFragment<Mask, Place, Config::kAlignedMask>> tensor_;
};

// Which of a lane's scores the band and the masks leave visible. The lister keeps these for each tile that is partly
// hidden, so that neither the heads that share a mask nor a pipeline's registers pay for its tests.
template <class Config, class Place>
class MaskBits {
  using Scores = typename Place::Scores;
  using Block = typename Place::Block;
  static constexpr int kCount = Scores::kLaneRows * Scores::kLaneColumns;
  static constexpr int kTileLanes = (Place::kKeysAcross ? Config::kQueries : Config::kKeys) / Scores::kRows * kWaveSize;

 public:
  using Bits = If<mask_bytes(kCount) == 4, u32, u64>;
  static_assert(kCount <= 8 * sizeof(Bits));
  static constexpr Bits kAll = Bits(-1) >> (8 * sizeof(Bits) - kCount);

  static DEVICE constexpr Bits bit(int r, int c) { return Bits(1) << (c * Scores::kLaneRows + r); }

  static DEVICE constexpr Bits of_row(int r) { return kAll / ((Bits(1) << Scores::kLaneRows) - 1) << r; }

  // By the band alone. What it shows of a row is one run of the lane's columns.
  static DEVICE Bits in_band(const Band& band, const Place& place) {
    auto before = [](int offset) {
      constexpr u32 kPeriod = Scores::column_offset(Scores::kRun);
      const u32 x = max(offset, 0), columns = x / kPeriod * Scores::kRun + min<u32>(x % kPeriod, Scores::kRun);
      return columns < Scores::kLaneColumns ? bit(0, columns) - 1 : kAll;
    };
    Bits bits = 0;
    UNROLL
    for (int r = 0; r < Scores::kLaneRows; ++r) {
      const Range seen = place.in(band, r);
      bits |= of_row(r) & before(seen.end) & ~before(seen.begin);
    }
    return bits;
  }

  // By the masks alone, in one block of columns.
  static DEVICE Bits test(const AttentionParams& params, const Sequence& sequence, const Place& place, int block) {
    Block part = place.block(block);
    // This changes nothing, but tells the compiler that a function's `//` and `%` have no negative operand.
    part.first_query &= kMaxTokens, part.first_key &= kMaxTokens;
    ElementMask<Config, Block> mask;
    mask.fetch(params, sequence, part);
    u32 bits = 0;
    Block::Scores::for_each([&](int r, int c) { bits |= mask.allows(params, sequence, part, r, c) ? bit(r, c) : 0; });
    return Bits(bits) << block * (kCount / Scores::kColumnBlocks);
  }

  // `first_row` is the wave's, within the tile.
  static DEVICE Bits* kept(const TileLists& lists, int row, int slot, u32 first_row) {
    return static_cast<Bits*>(lists.bits) +
           (i64(row * lists.slots + slot - 1) * kTileLanes + (first_row / Scores::kRows * kWaveSize + lane_index()));
  }

  // Starts their load.
  template <class Work>
  DEVICE void fetch(const AttentionParams& params, const Work& work, const Place& place, int row, int slot,
                    u32 first_row) {
    bits_ = kAll;
    if (rarely(slot == Visit::kUntested)) {
      bits_ = 0;
      NO_UNROLL  // it has few registers to spare
      for (int block = 0; block < Scores::kColumnBlocks; ++block) bits_ |= test(params, work.sequence, place, block);
      bits_ &= in_band(work.band, place);
    } else if (slot != Visit::kShown) {
      bits_ = *kept(params.lists, row, slot, first_row);
    }
  }

  // So many of the tile's columns, in whole blocks.
  DEVICE void skip_columns(u32 count) { bits_ = kAll & ~((~bits_ & kAll) >> count * kCount / Scores::kColumns); }

  DEVICE bool hides_any() const { return wave_any(bits_ != kAll); }
  DEVICE bool shows(int r, int c) const { return bits_ & bit(r, c); }
  DEVICE void hide(Scores& logits) const {
    logits.update([&](float logit, int r, int c) { return shows(r, c) ? logit : -kInfinity; });
  }

 private:
  Bits bits_;
};

}  // namespace flash_ck
