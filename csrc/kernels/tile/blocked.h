// Matrices that lie in global memory block by block, in the order of the lanes' registers. Each access of a wave then
// covers whole cache lines, and needs no test.
#pragma once

#include "tile/fragment.h"

namespace flash_ck {

// A fragment's worth of one, as it was loaded. `corner` is its first block, in a matrix of so many columns.
template <class T, class Frag>
class BlockedFragment {
  using Lanes = typename Frag::Lanes;
  static constexpr int kSize = Lanes::kSize, kLaneWords = Lanes::kRows * Lanes::kColumns * sizeof(T) / 4;
  static constexpr int kCellWords = min(kLaneWords, 4), kCellElements = kCellWords * 4 / sizeof(T);
  using Cell = Words<kCellWords>;

 public:
  DEVICE void load(const T* corner, u32 columns) {
    for_each_cell([&](int i, int j, int cell) { cells_[i][j][cell] = *at(corner, columns, i, j, cell); });
  }
  static DEVICE void store(const Frag& fragment, T* corner, u32 columns) {
    for_each_cell([&](int i, int j, int cell) {
      Cell words;
      UNROLL
      for (int w = 0; w < kCellWords; ++w)
        words[w] = pack_word<T>(cell * kCellWords + w, [&](int e) { return fragment.blocks[i][j][e]; });
      *const_cast<Cell*>(at(corner, columns, i, j, cell)) = words;
    });
  }

  DEVICE float value(int r, int c) const {
    const int e = Lanes::index(r % Lanes::kRows, c % Lanes::kColumns);
    return element_of<T>(cells_[r / Lanes::kRows][c / Lanes::kColumns][e / kCellElements], e % kCellElements);
  }

 private:
  static DEVICE const Cell* at(const T* corner, u32 columns, int i, int j, int cell) {
    return reinterpret_cast<const Cell*>(corner + i * kSize * columns + j * kSize * kSize) + cell * kWaveSize +
           lane_index();
  }

  template <class Visit>
  static DEVICE void for_each_cell(Visit visit) {
    constexpr int kCells = kLaneWords / kCellWords;
    UNROLL
    for (int n = 0; n < Frag::kRowBlocks * Frag::kColumnBlocks * kCells; ++n)
      visit(n / kCells % Frag::kRowBlocks, n / kCells / Frag::kRowBlocks, n % kCells);
  }

  Cell cells_[Frag::kRowBlocks][Frag::kColumnBlocks][kLaneWords / kCellWords];
};

// One of sums, which fragments are added to. It may be the first kColumns of a wider one.
template <int kBlockSize, int kColumns>
struct BlockedSums {
  static constexpr int kBlockFloats = kBlockSize * kBlockSize, kLaneFloats = kBlockFloats / kWaveSize;
  using Piece = Vector<float, kAtomicWidth>;

  float* origin;
  int columns = kColumns;

  DEVICE int offset(int row, int column) const { return row * columns + column * kBlockSize; }

  template <bool kSkipsZeros = false, class Frag>
  DEVICE void add(const Frag& fragment, int row, int column) const {
    for_each_piece(fragment, row, column, [](float* sums, const auto& block, int first) {
      bool adds = !kSkipsZeros;
      UNROLL
      for (int i = 0; i < kAtomicWidth; ++i) adds |= block[first + i] != 0;
      if (adds) add_piece(sums, block, first);
    });
  }

  // The same for the lane's i-th piece alone.
  template <class Frag>
  DEVICE void add(const Frag& fragment, int row, int column, int i) const {
    static_assert(kColumns % Frag::kColumns == 0);
    const int block = i * kAtomicWidth / kLaneFloats, first = i * kAtomicWidth % kLaneFloats;
    const int down = block / Frag::kColumnBlocks, across = block % Frag::kColumnBlocks;
    float* const corner = origin + offset(row, column) + lane_index() * kAtomicWidth;
    add_piece(corner + (offset(down * kBlockSize, across * kBlockSize) + first * kWaveSize),
              fragment.blocks[down][across], first);
  }

  template <class Frag>
  DEVICE void load(Frag& fragment, int row, int column) const {
    for_each_piece(fragment, row, column, [](const float* sums, auto& block, int first) {
      const Piece loaded = *reinterpret_cast<const Piece*>(sums);
      UNROLL
      for (int i = 0; i < kAtomicWidth; ++i) block[first + i] = loaded[i];
    });
  }

 private:
  template <class Block>
  static DEVICE void add_piece(float* sums, const Block& block, int first) {
    if constexpr (kAtomicWidth == 1)
      atomic_add(sums, block[first]);
    else
      atomic_add(sums, piece(block, first));
  }

  template <class Block>
  static DEVICE Piece piece(const Block& block, int first) {
    Piece result;
    UNROLL
    for (int i = 0; i < kAtomicWidth; ++i) result[i] = block[first + i];
    return result;
  }

  // Blocks past the last column are left out.
  template <class Frag, class Visit>
  DEVICE void for_each_piece(Frag& fragment, int row, int column, Visit visit) const {
    float* const corner = origin + offset(row, column) + lane_index() * kAtomicWidth;
    UNROLL
    for (int i = 0; i < Frag::kRowBlocks; ++i) {
      UNROLL
      for (int j = 0; j < Frag::kColumnBlocks; ++j) {
        if (kColumns % Frag::kColumns != 0 && column + j * kBlockSize >= kColumns) continue;
        float* lane = corner + offset(i * kBlockSize, j * kBlockSize);
        UNROLL
        for (int first = 0; first < kLaneFloats; first += kAtomicWidth)
          visit(lane + first * kWaveSize, fragment.blocks[i][j], first);
      }
    }
  }
};

}  // namespace flash_ck
