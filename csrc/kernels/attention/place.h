// The seam between the pipelines and what they share: the query, key and head of each element of a score fragment.
#pragma once

#include "attention/band.h"
#include "attention/chosen_keys.h"
#include "tile/fragment.h"

namespace flash_ck {

// The forward pass. Rows are queries, or with packed GQA, (query, head) pairs. With kChosen, the columns are the
// entries of a list of keys.
template <class ScoreFragment, int kPackedHeads, bool kChosen = false>
struct QueriesDown {
  using Scores = ScoreFragment;
  using Block = QueriesDown<typename Scores::ColumnBlock, kPackedHeads>;
  static constexpr bool kKeysAcross = true, kIndexed = kChosen;

  int first_query, first_head;  // of the block's tile
  int first_row;                // of the wave, within it
  int first_key;
  If<kIndexed, ChosenKeys> chosen;

  DEVICE u32 row(int r) const { return first_row + Scores::lane_row() + Scores::row_offset(r); }
  DEVICE int query(int r, int = 0) const { return first_query + int(row(r) / kPackedHeads); }
  DEVICE int head(int r) const { return first_head + row(r) % kPackedHeads; }
  DEVICE int key(int, int c) const {
    const int column = first_key + Scores::lane_column() + Scores::column_offset(c);
    if constexpr (kIndexed) return max(chosen.position(column), 0);
    return column;
  }

  // The wave's first row and column, where heads are not packed.
  DEVICE int top() const { return first_query + first_row; }
  DEVICE int left() const { return first_key; }

  // The columns of a row that are in the band. They count from the lane's first, which makes each a constant.
  DEVICE Range in(const Band& band, int r) const { return band.keys_of_all({query(r), query(r) + 1}) - key(r, 0); }
  DEVICE Block block(int i) const {
    return {first_query, first_head, first_row, first_key + i * Block::Scores::kColumns};
  }
};

// The backward pass. Rows are keys, so that P and dS are the row operands of dV and dK.
template <class ScoreFragment>
struct KeysDown {
  using Scores = ScoreFragment;
  using Block = KeysDown<typename Scores::ColumnBlock>;
  static constexpr bool kKeysAcross = false, kIndexed = false;

  int first_query, first_head;
  int first_key;  // of the wave

  DEVICE int query(int, int c) const { return first_query + Scores::lane_column() + Scores::column_offset(c); }
  DEVICE int head(int) const { return first_head; }
  DEVICE int key(int r, int = 0) const { return first_key + Scores::lane_row() + Scores::row_offset(r); }

  DEVICE int top() const { return first_key; }
  DEVICE int left() const { return first_query; }

  DEVICE Range in(const Band& band, int r) const { return band.queries_of_all({key(r), key(r) + 1}) - query(r, 0); }
  DEVICE Block block(int i) const { return {first_query + i * Block::Scores::kColumns, first_head, first_key}; }
};

}  // namespace flash_ck
