// Tensors with an element for each (query, key): the bias, its gradient and the mask.
#pragma once

#include "attention/place.h"
#include "attention/sequence.h"
#include "tile/blocked.h"

namespace flash_ck {

// A lane's part of one row of a score fragment, in one of them. With kContiguous, its keys are neighbours.
template <class T, class Place, bool kContiguous = false>
class PairwiseRow {
  using Scores = typename Place::Scores;

 public:
  DEVICE PairwiseRow(const AttentionParams& params, const View& view, const Sequence& sequence, const Place& place,
                     int r)
      : place_(place) {
    const int query = place.query(r, 0), key = Place::kIndexed ? 0 : place.key(r, 0);
    const int queries = sequence.queries.length - query, keys = min(sequence.keys.length, params.bias_keys) - key;
    const i64 key_stride = kContiguous ? 1 : view.column;
    first_ = sequence.queries.token<T>(view, place.head(r), query) + key * key_stride;
    stride_ = (Place::kKeysAcross ? key_stride : view.token) * sizeof(T);
    columns_ = min(queries, keys) <= 0 ? 0 : Place::kKeysAcross ? keys : queries;
  }

  DEVICE bool has(int c) const { return offset(c) < columns_; }
  DEVICE T* at(int c) const { return const_cast<T*>(advanced(first_, u32(offset(c)) * stride_)); }

 private:
  DEVICE int offset(int c) const { return Place::kIndexed ? place_.key(0, c) : Scores::column_offset(c); }

  const Place& place_;
  T* first_;
  u64 stride_;  // in bytes, which makes an address two multiply-adds
  int columns_;
};

// A score fragment's worth of one, loaded before the product that it goes with. With kAligned, its rows are contiguous
// and made of whole aligned runs of 8 elements.
template <class T, class Place, bool kAligned>
class PairwiseFragment {
  using Scores = typename Place::Scores;
  static constexpr int kRun = kAligned && Place::kKeysAcross ? Scores::kRun : 1, kRunBytes = kRun * sizeof(T);
  using Loaded = If<kRunBytes == 1, u8, If<kRunBytes == 2, u16, Words<ceil_div(kRunBytes, 4)>>>;
  using Held = Words<ceil_div(kRunBytes, 4)>;

 public:
  DEVICE void load(const AttentionParams& params, const View& view, const Sequence& sequence, const Place& place) {
    UNROLL
    for (int r = 0; r < Scores::kLaneRows; ++r) {
      const PairwiseRow<const T, Place, kAligned> row(params, view, sequence, place, r);
      UNROLL
      for (int c = 0; c < Scores::kLaneColumns; c += kRun) {
        const Loaded* source = reinterpret_cast<const Loaded*>(row.at(c));
        runs_[r][c / kRun] = load_or_zero<Held>(source, row.has(c));
      }
    }
  }

  DEVICE float value(int r, int c) const { return element_of<T>(runs_[r][c / kRun], c % kRun); }

  DEVICE bool nonzero(int r, int c) const {
    const Held& run = runs_[r][c / kRun];
    const int i = c % kRun;
    if constexpr (sizeof(T) == 1)
      return run[i / 4] & 0xffu << i % 4 * 8;
    else if constexpr (sizeof(T) == 4)
      return run[i];
    else
      return run[2 * i] | run[2 * i + 1];
  }

 private:
  Held runs_[Scores::kLaneRows][Scores::kLaneColumns / kRun];
};

// The first block of a wave's scores, in one that has been copied into blocks: see pipelines/block_scores.h.
template <class T, class Place>
DEVICE T* first_block(const View& view, const Sequence& sequence, const Place& place) {
  return locate<T>(view, sequence.batch, place.first_head, place.top()) +
         u32(place.left()) * Place::Scores::Lanes::kSize;
}

template <class T, class Place>
struct PairwiseBlocks : BlockedFragment<T, typename Place::Scores> {
  DEVICE void load(const AttentionParams&, const View& view, const Sequence& sequence, const Place& place) {
    BlockedFragment<T, typename Place::Scores>::load(first_block<const T>(view, sequence, place), view.token);
  }
};

}  // namespace flash_ck
