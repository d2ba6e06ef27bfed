// Matrices in shared memory, as operands of the portable products.
#pragma once

#include "tile/fragment.h"

namespace flash_ck {

// What fills a matrix. But for a plain copy, the lanes that are served together write to several rows.
enum class Writer { kCopy, kTransposingCopy, kFragment, kTransposedFragment };

// A column is spread over all the banks in one of two ways.
//   Padding: rows lie an odd number of units apart. A unit is what the lanes that are served together read of one row:
//     16 bytes, or twice that where a wave reads four columns of a block.
//   Swizzling: in each 128-byte line, row r has its units permuted by xor with r % 8; or, where rows are made of half
//     lines, with r / 2 % 4. This is for NVIDIA's asynchronous copy, which fetches half as many sectors again when a
//     line straddles two lines of shared memory.
// One of gfx950's copies fills 1 KiB, which is several rows. So where it can, the padding follows each KiB instead,
// and the rows are dealt to a round of KiBs in rotation, which leaves neighbours a unit apart in the banks as before.
//
// Padding alone leaves every eighth row in the same banks, or every fourth. For the writes that span such rows:
//   Skewing: rows are padded by 32 bytes, and each group of them is shifted. A transposing copy's cells then lie 32
//     bytes apart in the banks, and a transposed fragment's runs 64. Reads take four rows together, and do not suffer.
//   Shuffling: a fragment's 8-byte runs change places within their unit, as a transposing read allows.
template <class Mma, int kRows, int kColumns, Writer kWriter>
struct SharedMatrix {
  using T = typename Mma::Element;
  static constexpr int kUnitBytes = kWaveSize == 4 * Mma::kSize ? 32 : 16, kUnit = kUnitBytes / sizeof(T);
  static constexpr int kLineRows = kColumns * sizeof(T) % 128 == 0 ? 1 : 2, kLine = 128 / kLineRows / sizeof(T);
  // A fragment's is swizzled only where that needs no more arithmetic than its lanes' one xor.
  static constexpr bool kSwizzled = kAsyncCopyScatters && kColumns % kLine == 0 &&
                                    (kWriter == Writer::kCopy || (kWriter == Writer::kFragment && kLineRows == 1));
  static constexpr int kSweep = 1024 / sizeof(T), kRound = kSweep / kUnit;
  static constexpr bool kDealt = kWriter == Writer::kCopy && !kAsyncCopyScatters &&
                                 kAsyncCopyBytes * kWaveSize == 1024 && kRows % kRound == 0 &&
                                 (kColumns * sizeof(T) == 128 || kColumns * sizeof(T) == 256);
  static constexpr bool kSkewed = Mma::kSkews && (kWriter == Writer::kTransposingCopy ||
                                                  (kWriter == Writer::kTransposedFragment && kUnitBytes == 32));
  static constexpr int kSkewRows = kWriter == Writer::kTransposingCopy ? kUnitBytes / 4 : 4;
  static constexpr int kSkew = !kSkewed ? 0 : kWriter == Writer::kTransposingCopy ? -kUnit : 2 * kUnit;
  static constexpr bool kShuffled = kWriter == Writer::kFragment && sizeof(T) == 2 && Mma::kRun == 4;
  // A strip is the rows between two paddings.
  static constexpr int kStripRows = kDealt ? kSweep / kColumns : 1, kStrips = kRound / kStripRows;
  static constexpr int kStride = kStripRows * kColumns + (kSwizzled ? 0 : kSkewed ? 32 / sizeof(T) : kUnit);
  static_assert(kColumns % (2 * kUnit) == 0);

  alignas(kSwizzled ? 128 : 16) T elements[kRows / kStripRows * kStride + kRows / kSkewRows * kSkew];

  static DEVICE constexpr int start_of(int row) {
    if constexpr (kDealt)
      return (u32(row) / kRound * kStrips + u32(row) % kStrips) * kStride + u32(row) % kRound / kStrips * kColumns;
    else
      return row * kStride + int(u32(row) / kSkewRows) * kSkew;
  }
  static DEVICE constexpr int row_in_strip(u32 strip, u32 i) {
    return strip / kStrips * kRound + i * kStrips + strip % kStrips;
  }
  static DEVICE constexpr int offset(int row, int column) {
    const u32 place = Mma::shared_row(row);
    // As a sum, so that the compiler keeps one address for all the units of a row.
    if constexpr (kShuffled) column = (column & -kUnit) + (column ^ place / (128 / kUnitBytes) * Mma::kRun) % kUnit;
    return start_of(place) + (kSwizzled ? column ^ u32(row) % 8 / kLineRows * kUnit : column);
  }
  DEVICE T* at(int row, int column) { return elements + offset(row, column); }

  // Operands whose outer axis starts at `first`, and runs along the rows, or (kTransposed) along the columns.
  template <bool kTransposed, class Product = Mma>
  struct Reader {
    const T* origin;
    int first_column;

    template <Side kSide>
    DEVICE typename Product::Operand get(int block, int step) const {
      const int outer = block * Mma::kSize, depth = step * Product::kDepth;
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
        return Product::template read_transposed<kSide>(at);
      else
        return Mma::template read<kSide>(at);
    }
  };
  DEVICE Reader<false> rows(int first) const { return {elements + start_of(first), 0}; }
  template <class Product>
  DEVICE Reader<true, Product> columns(int first) const {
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
template <class Mma, int kRows, int kColumns, Images kImages, Writer kWriter>
struct TileImages {
  SharedMatrix<Mma, kRows, kColumns, Writer::kTransposingCopy> plain;
  SharedMatrix<Mma, kColumns, kRows, Writer::kTransposingCopy> transposed;
};
template <class Mma, int kRows, int kColumns, Writer kWriter>
struct TileImages<Mma, kRows, kColumns, Images::kPlain, kWriter> {
  SharedMatrix<Mma, kRows, kColumns, kWriter> plain;
};
template <class Mma, int kRows, int kColumns, Writer kWriter>
struct TileImages<Mma, kRows, kColumns, Images::kTransposed, kWriter> {
  SharedMatrix<Mma, kColumns, kRows, kWriter == Writer::kCopy ? Writer::kTransposingCopy : Writer::kTransposedFragment>
      transposed;
};

template <class MmaType, int kRowCount, int kColumnCount, Images kImages = Images::kPlain,
          Writer kWriter = Writer::kCopy>
struct SharedTile : TileImages<MmaType, kRowCount, kColumnCount, kImages, kWriter> {
  using Mma = MmaType;
  using T = typename Mma::Element;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount, kPerWord = 4 / sizeof(T);
  static constexpr bool kPlain = kImages != Images::kTransposed, kTransposed = kImages != Images::kPlain;

  DEVICE auto rows(int first = 0) const { return this->plain.rows(first); }
  template <class Product = Mma>
  DEVICE auto columns(int first = 0) const {
    if constexpr (kTransposed)
      return this->transposed.rows(first);
    else
      return this->plain.template columns<Product>(first);
  }

  DEVICE void write_cell(int row, int column, const Words<4>& cell) { write_shared(this->plain.at(row, column), cell); }

  // Rounds the elements `value(r, c)` of a wave's fragment to T, and puts its corner here.
  template <class Frag, class Value>
  DEVICE void store(const Value& value, int first_row, int first_column) {
    UNROLL
    for (int part = 0; part < parts<Frag>(); ++part) {
      auto word = [&](int r, int c) { return pack_operand_word<T>(c / kPerWord, [&](int i) { return value(r, i); }); };
      store_part<Frag>(part, first_row, word, first_column);
    }
  }

  // The same in parts, where `word(r, c)` starts with the lane's column c.
  template <class Frag>
  static DEVICE constexpr int parts() {
    return Frag::kLaneRows * Frag::kLaneColumns / (kPlain ? min(Frag::kRun, 4 * kPerWord) : 2);
  }
  template <class Frag, class Word>
  DEVICE void store_part(int part, int first_row, Word word, int first_column = 0) {
    static_assert(kWriter == Writer::kFragment && kPlain != kTransposed && sizeof(T) >= 2);
    constexpr int kRowParts = parts<Frag>() / Frag::kLaneRows, kWidth = Frag::kLaneColumns / kRowParts;
    const int r = part / kRowParts, c = part % kRowParts * kWidth;
    const int row = first_row + Frag::lane_row() + Frag::row_offset(r);
    const int column = first_column + Frag::lane_column() + Frag::column_offset(c);
    Words<kWidth / kPerWord> words;
    UNROLL
    for (int i = 0; i < kWidth / kPerWord; ++i) words[i] = word(r, c + kPerWord * i);
    if constexpr (kPlain) {
      write_shared(this->plain.at(row, column), words);
    } else {
      // The next column is in the same group of a skewed image.
      T* first = this->transposed.at(column, Mma::accumulator_place(row));
      write_shared(first, u16(words[0]));
      write_shared(first + this->transposed.start_of(Frag::column_offset(1)), u16(words[0] >> 16));
    }
  }
};

}  // namespace flash_ck
