// MFMA and WMMA. Their results give a lane one column and many rows, so the operands change places: the instruction
// computes the transpose, and a lane holds many keys of one query, already shaped as the next product's operand.
#pragma once

#include "arch/amd/instructions.h"

namespace flash_ck {

DEVICE int lane_index() { return u32(thread_index()) % kWaveSize; }

// A load that only some lanes make is a branch, and a narrow one is waited for there. So the others load zeros.
DEVICE_VARIABLE Words<16> zeros;
template <class Held, class Loaded>
DEVICE Held load_or_zero(const Loaded* source, bool exists) {
  return Held{*(exists ? source : reinterpret_cast<const Loaded*>(&zeros))};
}

// There is no instruction for it. The quotient is good to 1e-7, which a large softcap would magnify, so small values
// are kept as they are: either way 14 bits are right.
DEVICE float fast_tanh(float x) {
  return magnitude(x) < 0x1p-7f ? x : fused(-2, fast_reciprocal(1 + fast_exp2(2 * kLog2e * x)), 1);
}

template <int kBlockSize>
struct Layout {
  static_assert(kBlockSize == 16 || (kBlockSize == 32 && !kRdna));
  static constexpr int kSize = kBlockSize;
  static constexpr int kRows = 1, kColumns = kSize * kSize / kWaveSize;  // a lane's share
  static constexpr int kRun = kRdna3 ? 1 : kRdna4 ? 8 : 4;  // its columns come in runs of this many neighbours
  static constexpr int kRowLanes = kWaveSize / kSize;       // the lanes that share a row
  static constexpr int kNextRowLane = 1, kNextRunLane = kSize;
  using Block = Vector<float, kColumns>;

  static DEVICE int lane_row() { return lane_index() % kSize; }
  static DEVICE int lane_column() { return lane_index() / kSize * kRun; }
  static DEVICE constexpr int index(int, int column) { return column; }
};

// One product is as deep as a 128-bit read of LDS, which is two instructions where their operands are 64 bits.
// RDNA3 is the odd one: both halves of the wave hold the whole depth.
template <class T, int kBlockSize, bool kMirrored = false>
struct Mma : Layout<kBlockSize> {
  using Lanes = Layout<kBlockSize>;
  using Element = T;
  using Block = typename Lanes::Block;
  static constexpr int kWords = kRdna3 ? 8 : 4, kLaneDepth = kWords * 4 / sizeof(T);
  using Operand = Words<kWords>;
  static constexpr int kDepth = kRdna3 ? kLaneDepth : kLaneDepth * Lanes::kRowLanes;
  static constexpr bool kReadsTransposed = kCdna4 && sizeof(T) == 2;
  // Whether a shared matrix may be skewed, which relies on the lanes that CDNA2 and CDNA3 serve together.
  static constexpr bool kSkews = !kRdna && !kCdna4 && sizeof(T) == 2;
  static constexpr bool kShortSums = false;
  static constexpr int kLinks = 1;

  static constexpr int kInstructions = kRdna || (kCdna4 && sizeof(T) == 2) ? 1 : 2;

  // A small block's instructions take the low halves of four reads, and then their high halves. So that a large block
  // adds in that order too, it takes its steps in pairs: the passes may differ in their blocks, but not in their
  // scores.
  static constexpr int kStepsTogether = kInstructions == 2 && kBlockSize == 32 && sizeof(T) == 2 ? 2 : 1;
  static DEVICE Operand halves(const Operand& first, const Operand& second, int half) {
    return Operand{first[2 * half], first[2 * half + 1], second[2 * half], second[2 * half + 1]};
  }

  static DEVICE void multiply(Block& sums, const Operand& rows, const Operand& columns) {
    UNROLL
    for (int i = 0; i < kInstructions; ++i) issue(sums, rows, columns, i);
  }

  // A product's i-th instruction.
  static DEVICE void issue(Block& sums, const Operand& rows, const Operand& columns, int i) {
    if constexpr (kInstructions == 1)
      sums = matrix_product<T, kWords, Lanes::kColumns>(columns, rows, sums);
    else
      sums = matrix_product<T, 2, Lanes::kColumns>(Words<2>{columns[2 * i], columns[2 * i + 1]},
                                                   Words<2>{rows[2 * i], rows[2 * i + 1]}, sums);
  }

  // A row operand from an accumulator: `word(row, i)` packs the lane's i-th word of columns.
  template <class Word>
  static DEVICE Operand from_accumulator(Word word) {
    Operand operand;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const u32 own = word(0, i);
      if constexpr (kRdna3) {
        const u32 other = shuffle_xor<16>(own), even = lane_index() < 16 ? own : other,
                  odd = lane_index() < 16 ? other : own;
        operand[2 * i] = permute_bytes<0x5410>(even, odd);
        operand[2 * i + 1] = permute_bytes<0x7632>(even, odd);
      } else {
        operand[i] = own;
      }
    }
    return operand;
  }

  // Such an operand takes the columns in the order that lanes hold them. This is the column at each place of its depth.
  static DEVICE constexpr int accumulator_order(int place) {
    if constexpr (kRdna) return place;
    const int group = place % kDepth / kLaneDepth, i = place % kLaneDepth;
    return place / kDepth * kDepth + i / 4 * 4 * Lanes::kRowLanes + group * 4 + i % 4;
  }

  // Its inverse.
  static DEVICE constexpr int accumulator_place(int column) {
    if constexpr (kRdna) return column;
    const int run = column % kDepth / 4;
    return column / kDepth * kDepth + run % Lanes::kRowLanes * kLaneDepth + run / Lanes::kRowLanes * 4 + column % 4;
  }

  // Where a shared tile keeps each row, so that no read of it has a bank conflict. A large block's transposing read
  // takes 64 bytes from each of four neighbouring rows, so those are kept four rows' padding apart.
  static DEVICE constexpr int shared_row(int row) {
    return kReadsTransposed && kBlockSize == 32 ? (row & ~15) | (row & 3) << 2 | (row >> 2 & 3) : row;
  }

  // A row operand from anywhere: `read(row, depth, Words<n>{})` gives the words that start at that depth.
  template <class Read>
  static DEVICE Operand assemble(Read read) {
    Operand operand;
    UNROLL
    for (int part = 0; part < kWords / 4; ++part) {
      const Words<4> words = read(0, lane_depth() + part * 8, Words<4>{});
      UNROLL
      for (int i = 0; i < 4; ++i) operand[part * 4 + i] = words[i];
    }
    return operand;
  }

  // From shared memory, where `at(outer, depth)` is contiguous along the depth.
  template <Side, class At>
  static DEVICE Operand read(At at) {
    return read_lds<kWords>(at(Lanes::lane_row(), lane_depth()));
  }

  // From shared memory, where `at(depth, outer)` is contiguous along the outer axis. In accumulator order.
  template <Side, class At>
  static DEVICE Operand read_transposed(At at) {
    if constexpr (kReadsTransposed) {
      const int depth = Lanes::lane_column() + lane_index() % 16 / 4,
                outer = Lanes::lane_row() / 16 * 16 + lane_index() % 4 * 4;
      const Words<2> low = read_lds_transposed(at(depth, outer));
      const Words<2> high = read_lds_transposed(at(depth + accumulator_order(4), outer));
      return Operand{low[0], low[1], high[0], high[1]};
    } else {
      const T* first = at(first_gathered(), Lanes::lane_row());
      return from_elements([&](int depth) { return first[at(depth, 0) - at(0, 0)].bits; });
    }
  }

  // The same from anywhere, an element at a time: `bits(depth, outer)`.
  template <class Bits>
  static DEVICE Operand gather(Bits bits) {
    return from_elements([&](int depth) { return bits(first_gathered() + depth, Lanes::lane_row()); });
  }

 private:
  // `bits(depth)` is the element that lies so much deeper than the lane's first.
  template <class Bits>
  static DEVICE Operand from_elements(Bits bits) {
    static_assert(sizeof(T) == 2);
    Operand operand;
    UNROLL
    for (int i = 0; i < kWords; ++i) {
      operand[i] = bits(accumulator_order(2 * i)) | u32(bits(accumulator_order(2 * i + 1))) << 16;
    }
    return operand;
  }

  static DEVICE int first_gathered() { return kRdna3 ? 0 : Lanes::lane_column(); }
  static DEVICE int lane_depth() { return kRdna3 ? 0 : lane_index() / Lanes::kSize * kLaneDepth; }
};

// An fp32 operand is held as an accumulator block is. CDNA multiplies it as it is, and RDNA as three bf16 terms.
template <bool kMirrored>
struct Mma<float, 16, kMirrored> : Layout<16> {
  using Element = float;
  using Operand = Words<kColumns>;
  static constexpr int kDepth = 16, kStepsTogether = 1, kLinks = 1;
  static constexpr bool kReadsTransposed = true, kSkews = false, kShortSums = false;

  // Through a block of its own, so that a long sum is rounded once for all of these instructions.
  template <class Sums>
  static DEVICE void multiply(Sums& sums, const Operand& rows, const Operand& columns) {
    Sums part{};
    if constexpr (kRdna) {
      auto add = [&](int i, int j) {
        Mma<bf16, 16>::multiply(part, term(rows, kMirrored ? j : i), term(columns, kMirrored ? i : j));
      };
      add(2, 0), add(0, 2), add(1, 1), add(1, 0), add(0, 1), add(0, 0);  // the small ones first
    } else {
      UNROLL
      for (int i = 0; i < kColumns; ++i) part = matrix_product(element(columns, i), element(rows, i), part);
    }
    UNROLL
    for (int i = 0; i < kColumns; ++i) sums[i] += part[i];
    pin(sums);  // or the additions would sink to the sums' next use, and every part be kept until then
  }

  template <class Word>
  static DEVICE Operand from_accumulator(Word word) {
    Operand operand;
    UNROLL
    for (int i = 0; i < kColumns; ++i) operand[i] = word(0, i);
    return operand;
  }

  static DEVICE constexpr int shared_row(int row) { return row; }

  template <class Read>
  static DEVICE Operand assemble(Read read) {
    Words<4> cells[kColumns / 4];
    UNROLL
    for (int i = 0; i < kColumns / 4; ++i) cells[i] = read(0, lane_depth() + 4 * i, Words<4>{});
    return from_accumulator([&](int, int i) -> u32 { return cells[i / 4][i % 4]; });
  }

  template <Side, class At>
  static DEVICE Operand read(At at) {
    return read_lds<kColumns>(at(lane_row(), lane_depth()));
  }

  template <Side, class At>
  static DEVICE Operand read_transposed(At at) {
    return from_accumulator(
        [&](int, int i) { return bit_cast<u32, float>(*at(lane_column() + i * (kRdna3 ? 2 : 1), lane_row())); });
  }

 private:
  static DEVICE int lane_depth() { return lane_index() / kSize * kColumns; }
  static DEVICE float element(const Operand& operand, int i) { return bit_cast<float, u32>(operand[i]); }

  // The first is rounded, which gives the products that are dropped either sign. The compiler splits an operand once,
  // however many products take it.
  static DEVICE Mma<bf16, 16>::Operand term(const Operand& operand, int which) {
    auto bits = [&](int i) -> u32 {
      const u32 high = (operand[i] + 0x8000) & 0xffff0000;
      const float rest = element(operand, i) - bit_cast<float>(high);
      const float low = rest - bit_cast<float>(bit_cast<u32>(rest) & 0xffff0000);
      return which == 0 ? high : bit_cast<u32>(which == 1 ? rest : low);
    };
    return Mma<bf16, 16>::from_accumulator(
        [&](int, int i) { return permute_bytes<0x7632>(bits(2 * i), bits(2 * i + 1)); });
  }
};

// One instruction of a small block's two on CDNA2 and CDNA3, whose LDS has room for only 16 tokens of a wide head.
// Its rows come from an accumulator, and its columns are gathered.
template <class T>
struct ShallowMma : Mma<T, 16> {
  using Operand = Words<2>;
  static constexpr int kDepth = 16;

  static DEVICE void multiply(typename Mma<T, 16>::Block& sums, const Operand& rows, const Operand& columns) {
    sums = matrix_product<T, 2, Layout<16>::kColumns>(columns, rows, sums);
  }

  template <class Word>
  static DEVICE Operand from_accumulator(Word word) {
    return Operand{word(0, 0), word(0, 1)};
  }

  template <Side, class At>
  static DEVICE Operand read_transposed(At at) {
    const T* first = at(Layout<16>::lane_column(), Layout<16>::lane_row());
    auto bits = [&](int depth) -> u32 { return first[at(depth, 0) - at(0, 0)].bits; };
    return Operand{bits(0) | bits(1) << 16, bits(2) | bits(3) << 16};
  }
};

// For a product over so many tokens.
template <class T, int kBlockSize, int kTokens>
using MmaOver = If<(kTokens < Mma<T, kBlockSize>::kDepth), ShallowMma<T>, Mma<T, kBlockSize>>;

}  // namespace flash_ck
