// A wave's matrix of floats, in registers.
#pragma once

#include "tile/convert.h"
#include "tile/wave.h"

namespace flash_ck {

// A lane holds kLaneRows x kLaneColumns elements. Its element (r, c) is at row `lane_row() + row_offset(r)` and column
// `lane_column() + column_offset(c)`: a base that depends on the lane, plus an offset that the compiler knows.
template <int kBlockSize, int kRowCount, int kColumnCount>
struct Fragment {
  using Lanes = Layout<kBlockSize>;
  using ColumnBlock = Fragment<kBlockSize, kRowCount, kBlockSize>;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static_assert(kRows % kBlockSize == 0 && kColumns % kBlockSize == 0);
  static constexpr int kRowBlocks = kRows / kBlockSize, kColumnBlocks = kColumns / kBlockSize;
  static constexpr int kLaneRows = kRowBlocks * Lanes::kRows, kLaneColumns = kColumnBlocks * Lanes::kColumns;
  static constexpr int kRun = Lanes::kRun;

  typename Lanes::Block blocks[kRowBlocks][kColumnBlocks];

  static DEVICE int lane_row() { return Lanes::lane_row(); }
  static DEVICE int lane_column() { return Lanes::lane_column(); }
  static DEVICE constexpr int row_offset(int r) { return r * (kBlockSize / Lanes::kRows); }
  static DEVICE constexpr int column_offset(int c) { return c / kRun * kRun * Lanes::kRowLanes + c % kRun; }

  DEVICE float operator()(int r, int c) const { return blocks[r / Lanes::kRows][c / Lanes::kColumns][index(r, c)]; }
  DEVICE void set(int r, int c, float x) { blocks[r / Lanes::kRows][c / Lanes::kColumns][index(r, c)] = x; }

  template <class Visit>
  static DEVICE void for_each(Visit visit) {
    UNROLL
    for (int c = 0; c < kLaneColumns; ++c) {
      UNROLL
      for (int r = 0; r < kLaneRows; ++r) visit(r, c);
    }
  }
  // Replaces each element x by `function(x, r, c)`.
  template <class Function>
  DEVICE void update(Function function) {
    for_each([&](int r, int c) { set(r, c, function((*this)(r, c), r, c)); });
  }
  DEVICE void clear() {
    for_each([&](int r, int c) { set(r, c, 0); });
  }
  DEVICE void scale(float factor) {
    update([&](float x, int, int) { return x * factor; });
  }

  template <int kFirst, int kCount>
  DEVICE auto columns() const {
    Fragment<kBlockSize, kRows, kCount> part;
    part.for_each([&](int r, int c) { part.set(r, c, (*this)(r, kFirst / Lanes::kRowLanes + c)); });
    return part;
  }

  // Across the lanes that share a row.
  static DEVICE float row_sum(float x) { return sum_lanes<Lanes::kRowLanes, Lanes::kNextRunLane>(x); }
  static DEVICE float row_max(float x) { return max_lanes<Lanes::kRowLanes, Lanes::kNextRunLane>(x); }

 private:
  static DEVICE constexpr int index(int r, int c) { return Lanes::index(r % Lanes::kRows, c % Lanes::kColumns); }
};

}  // namespace flash_ck
