// Copies of a tile from global to shared memory, by a whole block, in two steps with the products between them:
// `fetch` starts the loads and `commit` ends them. `rows(i, bytes)` points so far into row i, which has kColumns
// elements; the tile's other columns become zeros.
#pragma once

#include "tile/shared_tile.h"

namespace flash_ck {

// Deals a grid of cells to the threads, up to `kMostAcross` neighbouring threads to the cells of one line.
template <int kLines, int kLineCells, int kThreads, int kMostAcross>
struct Deal {
  static constexpr int kAcross = min(kLineCells & -kLineCells, kMostAcross), kDown = kThreads / kAcross;
  // Threads that are left over when the lines run out take further cells of the same lines.
  static constexpr int kLaps = kDown > kLines&& kDown % kLines == 0 ? kDown / kLines : 1;
  static constexpr int kLinePasses = ceil_div(kLines, kDown), kCellPasses = ceil_div(kLineCells, kAcross* kLaps);
  static constexpr int kPasses = kLinePasses * kCellPasses;

  // Calls `visit(pass, line, cell)`.
  template <class Visit>
  static DEVICE void for_each(Visit visit) {
    const u32 thread = u32(thread_index()) % kThreads, down = thread / kAcross;
    UNROLL
    for (int i = 0; i < kLinePasses; ++i) {
      const int line = kLaps > 1 ? down % kLines : i * kDown + down;
      if (kLaps == 1 && (i + 1) * kDown > kLines && line >= kLines) continue;
      UNROLL
      for (int j = 0; j < kCellPasses; ++j) {
        const int cell = (j * kLaps + (kLaps > 1 ? down / kLines : 0)) * kAcross + thread % kAcross;
        if ((j + 1) * kLaps * kAcross <= kLineCells || cell < kLineCells) visit(i * kCellPasses + j, line, cell);
      }
    }
  }
};

// Puts a cell together from a row that is only aligned to kBytes. Single elements may lie any stride apart.
template <class Source, int kBytes>
struct Pieces {
  int columns;
  i64 stride;

  DEVICE Words<4> cell(const Source* row, int first_column) const {
    using Piece = If<kBytes == 1, u8, If<kBytes == 2, u16, If<kBytes == 4, u32, u64>>>;
    constexpr int kWidth = kBytes / sizeof(Source);
    Words<4> words{};
    UNROLL
    for (int i = 0; i < 16 / kBytes; ++i) {
      const int column = first_column + i * kWidth;
      const Source* source = row + column * (kWidth == 1 ? stride : 1);
      const u64 bits = column < columns ? *reinterpret_cast<const Piece*>(source) : 0;
      words[i * kBytes / 4] |= bits << i * kBytes % 4 * 8;
      if constexpr (kBytes == 8) words[2 * i + 1] = bits >> 32;
    }
    return words;
  }
};

// Through registers, where fp8 can be widened, the tile transposed, and its cells put together from smaller loads.
template <class Tile, class Source, int kColumns, int kThreads, int kLoadBytes>
class StagedCopy {
  using T = typename Tile::T;
  static constexpr int kWidth = 16 / sizeof(Source), kCells = Tile::kColumns / kWidth;
  static constexpr int kWidening = sizeof(T) / sizeof(Source), kTileWidth = 16 / sizeof(T);
  // A thread transposes a few rows into words of the transposed image: four, unless two keep more threads busy.
  static constexpr int kStack = !Tile::kTransposed ? 1 : sizeof(T) == 1 || Tile::kRows / 4 * kCells >= kThreads ? 4 : 2;
  // Eight threads of one row would write to the same banks when they transpose or widen, so then there are four.
  using Cells = Deal<Tile::kRows / kStack, kCells, kThreads, Tile::kTransposed || (kWidening > 1) ? 4 : 8>;

 public:
  static constexpr bool kStaged = true;

  If<(kLoadBytes < 16), Pieces<Source, kLoadBytes>> pieces;

  template <class Rows>
  DEVICE void fetch(Tile&, Rows rows) {
    Cells::for_each([&](int pass, int line, int cell) {
      UNROLL
      for (int i = 0; i < kStack; ++i) {
        if constexpr (kLoadBytes < 16) {
          held_[pass][i] = pieces.cell(rows(row(line, i), 0), cell * kWidth);
        } else {
          const Source* source = rows(row(line, i), cell * sizeof(Words<4>));
          held_[pass][i] = kColumns == Tile::kColumns || cell * kWidth < kColumns
                               ? *reinterpret_cast<const Words<4>*>(source)
                               : Words<4>{};
        }
      }
    });
  }

  DEVICE void commit(Tile& tile) const {
    Cells::for_each([&](int pass, int line, int cell) {
      UNROLL
      for (int part = 0; part < kWidening; ++part) {
        const int column = cell * kWidth + part * kTileWidth;
        Words<4> stack[kStack];
        UNROLL
        for (int i = 0; i < kStack; ++i) {
          stack[i] = widen(held_[pass][i], part);
          if constexpr (Tile::kPlain) write_shared(tile.plain.at(row(line, i), column), stack[i]);
        }
        if constexpr (Tile::kTransposed) store_transposed(tile, stack, line * kStack, column);
      }
    });
  }

 private:
  static DEVICE int row(int line, int i) {
    using Mma = typename Tile::Mma;
    if constexpr (Tile::kTransposed) return Mma::accumulator_order(line * kStack) + Mma::accumulator_order(i);
    return line;
  }

  static DEVICE Words<4> widen(const Words<4>& words, int part) {
    if constexpr (kWidening == 1)
      return words;
    else if constexpr (kWidening == 4)
      return widen_fp8_to_floats<Source>(words[part]);
    else
      return widen_fp8<T, Source>(words[2 * part], words[2 * part + 1]);
  }

  static DEVICE void store_transposed(Tile& tile, const Words<4> (&stack)[kStack], int place, int column) {
    // The cell's columns and the offsets within it have no bit in common, so their addresses add.
    T* corner = tile.transposed.at(column, place);
    auto at = [&](int i) { return corner + tile.transposed.offset(i, 0); };
    UNROLL
    for (int word = 0; word < 4; ++word) {
      if constexpr (sizeof(T) == 1) {
        const Words<4> columns =
            transpose_bytes(Words<4>{stack[0][word], stack[1][word], stack[2][word], stack[3][word]});
        UNROLL
        for (int i = 0; i < 4; ++i) write_shared(at(4 * word + i), u32(columns[i]));
      } else {
        Words<kStack / 2> even, odd;
        UNROLL
        for (int i = 0; i < kStack / 2; ++i) {
          even[i] = permute_bytes<0x5410>(stack[2 * i][word], stack[2 * i + 1][word]);
          odd[i] = permute_bytes<0x7632>(stack[2 * i][word], stack[2 * i + 1][word]);
        }
        write_shared(at(2 * word), even);
        write_shared(at(2 * word + 1), odd);
      }
    }
  }

  Words<4> held_[Cells::kPasses][kStack];
};

// Straight into shared memory, each lane to a place of its own. The copy ends with `async_wait`.
template <class Tile, int kColumns, int kThreads>
class ScatteredCopy {
  using T = typename Tile::T;
  static constexpr int kWidth = kAsyncCopyBytes / sizeof(T);

 public:
  static constexpr bool kStaged = false;

  template <class Rows>
  DEVICE void fetch(Tile& tile, Rows rows) {
    Deal<Tile::kRows, Tile::kColumns / kWidth, kThreads, 8>::for_each([&](int, int row, int cell) {
      const int column = cell * kWidth;
      async_copy(tile.plain.at(row, column), rows(row, column * sizeof(T)),
                 kColumns < Tile::kColumns && column >= kColumns);
    });
  }

  DEVICE void commit(Tile&) const {}
};

// The same where lanes land side by side. The block sweeps the whole image, a wave's worth of cells at a time. Padding
// within a sweep is filled with its row's last cell.
template <class Tile, int kThreads>
class SweptCopy {
  using T = typename Tile::T;
  using Image = decltype(Tile::plain);
  static constexpr int kWidth = kAsyncCopyBytes / sizeof(T), kWaves = kThreads / kWaveSize;
  static constexpr u32 kRowCells = (Image::kDealt ? Tile::kColumns : Image::kStride) / kWidth;
  static constexpr u32 kCells = Tile::kRows * kRowCells;
  static constexpr int kSweepStride = Image::kDealt ? Image::kStride : kWaveSize * kWidth;

 public:
  static constexpr bool kStaged = false;
  static constexpr int kPasses = ceil_div(kCells, kThreads);

  template <class Rows>
  DEVICE void fetch(Tile& tile, Rows rows) {
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (takes_part(pass)) load(tile, pass, source(rows, pass));
    }
  }

  // A pass's two steps, for a pipeline that puts products between them.
  template <class Rows>
  DEVICE const T* source(Rows rows, int pass) const {
    const u32 cell = pass * kThreads + thread_index(), sweep = cell / kWaveSize;
    const int row = Image::kDealt ? Image::row_in_strip(sweep, lane_index() / kRowCells) : cell / kRowCells;
    return rows(Tile::Mma::shared_row(row), min<int>(cell % kRowCells * kWidth, Tile::kColumns - kWidth) * sizeof(T));
  }
  DEVICE void load(Tile& tile, int pass, const T* source) const {
    if (takes_part(pass)) async_copy(tile.plain.elements + (pass * kWaves + wave_) * kSweepStride, source);
  }

  DEVICE void commit(Tile&) const {}

 private:
  DEVICE bool takes_part(int pass) const {
    const u32 thread = kCells % kWaveSize == 0 ? wave_ * kWaveSize : thread_index();
    return (pass + 1) * kThreads <= kCells || pass * kThreads + thread < kCells;
  }

  int wave_ = wave_index();
};

// A tile can skip the registers when nothing has to be done to it on its way.
template <class Tile, class Source, int kColumns, int kThreads, bool kAsync, int kLoadBytes = 16>
using TileCopy = If<kAsync && kLoadBytes == 16 && kSame<Source, typename Tile::T> && !Tile::kTransposed &&
                        (kAsyncCopyScatters || kColumns == Tile::kColumns),
                    If<kAsyncCopyScatters, ScatteredCopy<Tile, kColumns, kThreads>, SweptCopy<Tile, kThreads>>,
                    StagedCopy<Tile, Source, kColumns, kThreads, kLoadBytes>>;

// Into the transposed image, from a matrix that is contiguous along its rows' index: column j starts at
// `origin + j * stride`. Rows outside `live` become zeros.
template <class Tile, class Source, int kColumns, int kThreads>
class ColumnMajorCopy {
  using T = typename Tile::T;
  using Mma = typename Tile::Mma;
  static constexpr int kRun = 4;  // accumulator order keeps runs of four 16-bit elements together
  static_assert(sizeof(T) == 2 && kSame<Source, T>);
  using Cells = Deal<Tile::kColumns, Tile::kRows / kRun, kThreads, 16>;

 public:
  static constexpr bool kStaged = true;

  DEVICE void fetch(const T* origin, i64 stride, Range live) {
    const bool whole =
        live.contains(Range{0, Tile::kRows}) && (u64(origin) | stride * sizeof(T)) % sizeof(Words<2>) == 0;
    auto load = [&](auto run_at) {
      Cells::for_each([&](int pass, int column, int cell) {
        const int row = Mma::accumulator_order(cell * kRun);
        held_[pass] = run_at(origin + min(column, kColumns - 1) * stride, row);
      });
    };
    if (whole) {
      load([](const T* column, int row) { return *reinterpret_cast<const Words<2>*>(column + row); });
    } else {
      load([&](const T* column, int row) {
        auto bits = [&](int i) -> u32 { return live.contains(row + i) ? column[row + i].bits : 0; };
        return Words<2>{bits(0) | bits(1) << 16, bits(2) | bits(3) << 16};
      });
    }
  }

  DEVICE void commit(Tile& tile) const {
    Cells::for_each(
        [&](int pass, int column, int cell) { write_shared(tile.transposed.at(column, cell * kRun), held_[pass]); });
  }

 private:
  Words<2> held_[Cells::kPasses];
};

}  // namespace flash_ck
