// Matrices in shared memory, as operands of the portable products.
#pragma once

#include "tile/fragment.h"

namespace flash_ck {

// A column is spread over all the banks in one of two ways.
//   Padding: rows lie an odd number of units apart. A unit is what the lanes that are served together read of one row:
//     16 bytes, or twice that where a wave reads four columns of a block.
//   Swizzling: in each 128-byte line, row r has its units permuted by xor with r % 8; or, where rows are made of half
//     lines, with r / 2 % 4. This is for NVIDIA's asynchronous copy, which fetches half as many sectors again when a
//     line straddles two lines of shared memory.
// One of gfx950's copies fills 1 KiB, which is several rows. So where it can, the padding follows each KiB instead,
// and the rows are dealt to a round of KiBs in rotation, which leaves neighbours a unit apart in the banks as before.
template <class Mma, int kRows, int kColumns, bool kMaySwizzle = false>
struct SharedMatrix {
  using T = typename Mma::Element;
  static constexpr int kUnit = (kWaveSize == 4 * Mma::kSize ? 32 : 16) / sizeof(T);
  static constexpr int kLineRows = kColumns * sizeof(T) % 128 == 0 ? 1 : 2, kLine = 128 / kLineRows / sizeof(T);
  static constexpr bool kSwizzled = kMaySwizzle && kAsyncCopyScatters && kColumns % kLine == 0;
  static constexpr int kSweep = 1024 / sizeof(T), kRound = kSweep / kUnit;
  static constexpr bool kDealt = kMaySwizzle && !kAsyncCopyScatters && kAsyncCopyBytes * kWaveSize == 1024 &&
                                 kRows % kRound == 0 && (kColumns * sizeof(T) == 128 || kColumns * sizeof(T) == 256);
  // A strip is the rows between two paddings.
  static constexpr int kStripRows = kDealt ? kSweep / kColumns : 1, kStrips = kRound / kStripRows;
  static constexpr int kStride = kStripRows * kColumns + (kSwizzled ? 0 : kUnit);
  static_assert(kColumns % (2 * kUnit) == 0);

  alignas(kSwizzled ? 128 : 16) T elements[kRows / kStripRows * kStride];

  static DEVICE constexpr int start_of(int row) {
    if constexpr (kDealt)
      return (u32(row) / kRound * kStrips + u32(row) % kStrips) * kStride + u32(row) % kRound / kStrips * kColumns;
    else
      return row * kStride;
  }
  static DEVICE constexpr int row_in_strip(u32 strip, u32 i) {
    return strip / kStrips * kRound + i * kStrips + strip % kStrips;
  }
  static DEVICE constexpr int offset(int row, int column) {
    return start_of(Mma::shared_row(row)) + (kSwizzled ? column ^ u32(row) % 8 / kLineRows * kUnit : column);
  }
  DEVICE T* at(int row, int column) { return elements + offset(row, column); }

  // Operands whose outer axis starts at `first`, and runs along the rows, or (kTransposed) along the columns.
  template <bool kTransposed>
  struct Reader {
    const T* origin;
    int first_column;

    template <Side kSide>
    DEVICE typename Mma::Operand get(int block, int step) const {
      const int outer = block * Mma::kSize, depth = step * Mma::kDepth;
      const u32 first_row = kTransposed ? depth : outer, first = first_column + (kTransposed ? outer : depth);
      auto at = [&](int row, int column) {
        const T* lane = origin + offset(row, column);
        if constexpr (kSwizzled)
          return Mma::swizzled(lane, first % kLine * sizeof(T),
                               (first_row * kStride + first / kLine * kLine) * sizeof(T));
        else
          return lane + (start_of(first_row) + first);
      };
      if constexpr (kTransposed)
        return Mma::template read_transposed<kSide>(at);
      else
        return Mma::template read<kSide>(at);
    }
  };
  DEVICE Reader<false> rows(int first) const { return {elements + start_of(first), 0}; }
  DEVICE Reader<true> columns(int first) const {
    if constexpr (kSwizzled)
      return {elements, first};
    else
      return {elements + first, 0};
  }
};

// How a tile is kept. Without a transposing read, a tile whose columns are operands either keeps a transposed image,
// with its rows in accumulator order, or is gathered an element at a time.
enum class Images { kPlain, kTransposed, kBoth };

// Bases, and not [[no_unique_address]] members: NVRTC 13.0 puts those at offsets that disagree with its own sizeof.
template <class Mma, int kRows, int kColumns, Images kImages, bool kMaySwizzle>
struct TileImages {
  SharedMatrix<Mma, kRows, kColumns, kMaySwizzle> plain;
  SharedMatrix<Mma, kColumns, kRows> transposed;
};
template <class Mma, int kRows, int kColumns, bool kMaySwizzle>
struct TileImages<Mma, kRows, kColumns, Images::kPlain, kMaySwizzle> {
  SharedMatrix<Mma, kRows, kColumns, kMaySwizzle> plain;
};
template <class Mma, int kRows, int kColumns, bool kMaySwizzle>
struct TileImages<Mma, kRows, kColumns, Images::kTransposed, kMaySwizzle> {
  SharedMatrix<Mma, kColumns, kRows> transposed;
};

template <class MmaType, int kRowCount, int kColumnCount, Images kImages = Images::kPlain, bool kMaySwizzle = true>
struct SharedTile : TileImages<MmaType, kRowCount, kColumnCount, kImages, kMaySwizzle> {
  using Mma = MmaType;
  using T = typename Mma::Element;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr bool kPlain = kImages != Images::kTransposed, kTransposed = kImages != Images::kPlain;

  DEVICE auto rows(int first = 0) const { return this->plain.rows(first); }
  DEVICE auto columns(int first = 0) const {
    if constexpr (kTransposed)
      return this->transposed.rows(first);
    else
      return this->plain.columns(first);
  }

  // Rounds a wave's fragment of 16-bit elements into the rows from `first_row` on.
  template <class Frag>
  DEVICE void store(const Frag& fragment, int first_row) {
    static_assert(kPlain != kTransposed && sizeof(T) == 2);
    UNROLL
    for (int r = 0; r < Frag::kLaneRows; ++r) {
      const int row = first_row + Frag::lane_row() + Frag::row_offset(r);
      UNROLL
      for (int c = 0; c < Frag::kLaneColumns; c += 2)
        store_pair<Frag>(pack_operand_word<T>(c / 2, [&](int i) { return fragment(r, i); }), row, c);
    }
  }

  // The lane's columns c and c + 1 of such a fragment.
  template <class Frag>
  DEVICE void store_pair(u32 pair, int row, int c) {
    const int column = Frag::lane_column() + Frag::column_offset(c);
    if constexpr (kPlain) {
      static_assert(Frag::kRun % 2 == 0);
      *reinterpret_cast<u32*>(this->plain.at(row, column)) = pair;
    } else {
      const int place = Mma::accumulator_place(row), next = Frag::column_offset(1);
      this->transposed.at(column, place)->bits = pair;
      this->transposed.at(column + next, place)->bits = pair >> 16;
    }
  }
};

}  // namespace flash_ck
