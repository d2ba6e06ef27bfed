// Products with an fp8 matrix that stays fp8 in shared memory, and so passes through it at half the size.
//
// It is read as a 16-bit matrix whose elements are pairs of columns, and widened in registers. Of each 16 columns, that
// gives lane t of four the columns 4t to 4t + 3, where mma.sync expects 2t, 2t + 1, 2t + 8 and 2t + 9. The other side
// of the product follows suit, where it is loaded or stored.
#pragma once

#include "tile/operands.h"

namespace flash_ck {

// A tile's rows as column operands.
template <class Mma, class Stored, int kOuter, int kDepth>
struct PairedRows {
  using T = typename Mma::Element;
  Operands<Mma, kOuter, kDepth / 2> pairs;

  template <class Tile>
  DEVICE PairedRows(const Tile& tile) {
    pairs.read(tile.rows());
  }

  template <Side>
  DEVICE Words<4> get(int block, int step) const {
    const Words<4>& words = pairs.operands[block][step / 2];
    return widen_fp8<T, Stored>(words[step % 2], words[2 + step % 2]);
  }
};

// A tile's columns as column operands.
template <class Mma, class Stored, int kOuter, int kDepth>
struct PairedColumns {
  using T = typename Mma::Element;
  Operands<Mma, kOuter / 2, kDepth> pairs;

  template <class Tile>
  DEVICE PairedColumns(const Tile& tile) {
    pairs.read(tile.columns());
  }

  // A word holds two columns of two rows. The even columns make one half of the operand, and the odd ones the other.
  template <Side>
  DEVICE Words<4> get(int block, int step) const {
    const Words<4>& words = pairs.operands[block / 2][step];
    const u32 upper = words[block % 2 * 2], lower = words[block % 2 * 2 + 1];
    return widen_fp8<T, Stored>(permute_bytes<0x6420>(upper, lower), permute_bytes<0x7531>(upper, lower));
  }
};

// The rows that go with PairedRows, from a matrix of T. The product is in fp16, so a row of bf16 is scaled by a power
// of two into that range. It stays exact down to 2^-28 of its largest element.
template <class Mma, class T, int kOuter, int kDepth>
class PairedOperands : public Operands<Mma, kOuter, kDepth> {
  static_assert(Mma::kRun == 2 && Mma::kRowLanes == 4, "for mma.sync's layout");
  using Rows = Fragment<16, kOuter, kDepth>;
  static constexpr bool kScales = kSame<T, bf16>;

 public:
  // As Operands::load, of a multiple of 16 columns. Nothing waits for it until `convert`.
  template <int kColumns, class Row>
  DEVICE void load(Row row) {
    this->fill([&](int block, int step) {
      auto run = [&](int r) {
        const auto* source = row(2 * block + r) + step * 16 + 2 * Mma::lane_column();
        return step * 16 < kColumns ? *reinterpret_cast<const Words<2>*>(source) : Words<2>{};
      };
      const Words<2> upper = run(0), lower = run(1);
      return Words<4>{upper[0], lower[0], upper[1], lower[1]};
    });
  }

  // A row's largest element comes to lie between 2^14 and 2^15.
  DEVICE void convert() {
    if constexpr (kScales) {
      Operands<flash_ck::Mma<T, 16>, kOuter, kDepth> loaded;
      loaded.fill([&](int block, int step) { return this->operands[block][step]; });
      float largest[Rows::kLaneRows] = {}, gains[Rows::kLaneRows];
      Rows::for_each([&](int r, int c) { largest[r] = max_number(largest[r], magnitude(loaded(r, c))); });
      UNROLL
      for (int r = 0; r < Rows::kLaneRows; ++r) {
        const int exponent = max((bit_cast<int>(Rows::row_max(largest[r])) >> 23) - 14, 1);
        units_[r] = bit_cast<float>(exponent << 23);
        gains[r] = bit_cast<float>((254 - exponent) << 23);
      }
      this->round([&](int r, int c) { return loaded(r, c) * gains[r]; });
    }
  }

  template <class Products>
  DEVICE void unscale(Products& products) const {
    if constexpr (kScales) products.update([&](float x, int r, int) { return x * units_[r]; });
  }

 private:
  float units_[Rows::kLaneRows];
};

// The sums of a product with PairedColumns. A lane's even columns come before its odd ones in the registers.
template <class Sums>
struct PairedSums : Sums {
  static constexpr int kRun = 4;

  static DEVICE int lane_column() { return 2 * Sums::lane_column(); }
  static DEVICE constexpr int column_offset(int c) { return c / kRun * 16 + c % kRun; }
  DEVICE float operator()(int r, int c) const { return Sums::operator()(r, c / 4 * 4 + c % 2 * 2 + c / 2 % 2); }
};

}  // namespace flash_ck
