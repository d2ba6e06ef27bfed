// mma.sync. A block is two m16n8 results side by side, which is also how wgmma deals its accumulator to each warp.
#pragma once

#include "arch/nvidia/instructions.h"

namespace flash_ck {

DEVICE int lane_index() { return u32(thread_index()) % kWaveSize; }

template <class Held, class Loaded>
DEVICE Held load_or_zero(const Loaded* source, bool exists) {
  return exists ? Held{*source} : Held{};
}

template <class Value>
DEVICE void write_shared(void* destination, const Value& value) {
  *static_cast<Value*>(destination) = value;
}

template <int kBlockSize>
struct Layout {
  static_assert(kBlockSize == 16);
  static constexpr int kSize = 16;
  static constexpr int kRows = 2, kColumns = 4;  // a lane's share; its rows are 8 apart
  static constexpr int kRun = 2;                 // its columns come in runs of this many neighbours
  static constexpr int kRowLanes = 4;            // the lanes that share a row
  static constexpr int kNextRowLane = 4, kNextRunLane = 1;
  using Block = Vector<float, 8>;

  static DEVICE int lane_row() { return lane_index() / 4; }
  static DEVICE int lane_column() { return lane_index() % 4 * 2; }
  static DEVICE constexpr int index(int row, int column) { return column / 2 * 4 + row * 2 + column % 2; }
};

template <class Factor, int kBlockSize, bool kMirrored = false>
struct Mma : Layout<kBlockSize> {
  using T = If<kSame<Factor, tf32>, float, Factor>;
  using Element = T;
  using Block = typename Layout<kBlockSize>::Block;
  using Operand = Words<4>;
  static constexpr int kDepth = 32 / sizeof(T);
  static constexpr bool kReadsTransposed = sizeof(T) >= 2;
  static constexpr bool kSkews = false;
  static constexpr bool kShortSums = sizeof(T) == 1;  // on sm_89 they keep 14 bits, and drop the rest
  static constexpr int kStepsTogether = 1;

  static DEVICE void multiply(Block& sums, const Operand& rows, const Operand& columns) {
    if constexpr (kSame<Factor, tf32>)
      issue<tf32>(sums, high_terms(rows), high_terms(columns));
    else
      issue<T>(sums, rows, columns);
  }

  // An fp32 product is three links of a chain, the small terms first. The tensor cores truncate their sums, so the
  // chain starts from zero, and no long sum passes through them.
  static constexpr int kLinks = kSame<Factor, float> ? 3 : 1;
  static DEVICE void add_link(Block& part, const Operand& rows, const Operand& columns, int link) {
    issue<tf32>(part, link == kMirrored ? low_terms(rows) : high_terms(rows),
                link == !kMirrored ? low_terms(columns) : high_terms(columns));
  }

  // Left to order all the chains of a product, ptxas runs out of registers, and then takes them one by one.
  static DEVICE void keep_order() { signal_profiler(); }

  // A row operand from an accumulator: `word(row, i)` packs the lane's i-th word of columns.
  template <class Word>
  static DEVICE Operand from_accumulator(Word word) {
    return {word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
  }

  // Such an operand takes the columns in the order that lanes hold them. This is the column at each place of its depth.
  static DEVICE constexpr int accumulator_order(int place) {
    if constexpr (sizeof(T) == 4) return place / 8 * 8 + place % 4 * 2 + place / 4 % 2;
    return sizeof(T) == 2 ? place : place / 16 * 16 + place % 16 / 4 * 2 + place % 4 / 2 * 8 + place % 2;
  }

  // Where a shared tile keeps each row, so that no read of it has a bank conflict.
  static DEVICE constexpr int shared_row(int row) { return row; }

  // Flips some bits of an address, then adds to it. So a swizzled tile costs one register, and an xor for some reads.
  static DEVICE const T* swizzled(const T* pointer, u32 flipped, u32 added) {
    return static_cast<const T*>(shared_pointer((shared_address(pointer) ^ flipped) + added));
  }

  // A row operand from anywhere: `read(row, depth, Words<n>{})` gives the words that start at that depth.
  template <class Read>
  static DEVICE Operand assemble(Read read) {
    const int depth = lane_index() % 4 * (kDepth / 8);
    Operand operand;
    UNROLL
    for (int i = 0; i < 4; ++i) operand[i] = read(i % 2, depth + i / 2 * (kDepth / 2), Words<1>{})[0];
    return operand;
  }

  // From shared memory, where `at(outer, depth)` is contiguous along the depth.
  template <Side kSide, class At>
  static DEVICE Operand read(At at) {
    return load_matrices<false>(at(outer_half<kSide>() * 8 + lane_index() % 8, depth_half<kSide>() * (kDepth / 2)));
  }

  // From shared memory, where `at(depth, outer)` is contiguous along the outer axis. In accumulator order.
  template <Side kSide, class At>
  static DEVICE Operand read_transposed(At at) {
    if constexpr (sizeof(T) == 4) {
      auto word = [&](int deeper, int further) {
        return load_word(at(Mma::lane_column() + deeper, Mma::lane_row() + further * 8));
      };
      if constexpr (kSide == Side::kRows) return {word(0, 0), word(0, 1), word(1, 0), word(1, 1)};
      return {word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
    } else {
      return load_matrices<true>(at(depth_half<kSide>() * 8 + lane_index() % 8, outer_half<kSide>() * 8));
    }
  }

 private:
  template <class Format>
  static DEVICE void issue(Block& sums, const Operand& rows, const Operand& columns) {
    mma_sync<Format>(&sums[0], rows, columns[0], columns[1]);
    mma_sync<Format>(&sums[4], rows, columns[2], columns[3]);
  }

  // Rounded to nearest, which leaves the product of two low terms small enough to drop, and of either sign. The
  // compiler splits an operand once, however many products take it.
  static DEVICE Operand high_terms(Operand x) {
    UNROLL
    for (int i = 0; i < 4; ++i) x[i] = round_to_tf32(bit_cast<float, u32>(x[i]));
    return x;
  }
  static DEVICE Operand low_terms(Operand x) {
    const Operand high = high_terms(x);
    UNROLL
    for (int i = 0; i < 4; ++i) x[i] = bit_cast<u32>(bit_cast<float, u32>(x[i]) - bit_cast<float, u32>(high[i]));
    return x;
  }

  template <Side kSide>
  static DEVICE int outer_half() {
    return kSide == Side::kRows ? lane_index() / 8 % 2 : lane_index() / 16;
  }
  template <Side kSide>
  static DEVICE int depth_half() {
    return kSide == Side::kRows ? lane_index() / 16 : lane_index() / 8 % 2;
  }
};

// For a product over so many tokens.
template <class T, int kBlockSize, int kTokens>
using MmaOver = Mma<T, kBlockSize>;

}  // namespace flash_ck
