// The operands of a product, when they are kept in registers; and the product itself.
#pragma once

#include "tile/fragment.h"

namespace flash_ck {

// Row operands that are read from global memory as they are needed. `row(r)` points to the lane's r-th row, which has
// kColumns elements.
template <class Mma, int kColumns, class Row>
struct GlobalRows {
  Row row;

  template <Side>
  DEVICE typename Mma::Operand get(int block, int step) const {
    return Mma::assemble([&]<class Run>(int r, int depth, Run zeros) {
      const int column = step * Mma::kDepth + depth;
      const bool inside = (step + 1) * Mma::kDepth <= kColumns || column < kColumns;
      return inside ? *reinterpret_cast<const Run*>(row(block * Mma::kRows + r) + column) : zeros;
    });
  }
};

template <class Mma, int kOuter, int kDepth>
struct Operands {
  using T = typename Mma::Element;
  using Operand = typename Mma::Operand;
  static_assert(kOuter % Mma::kSize == 0 && kDepth % Mma::kDepth == 0);
  static constexpr int kBlocks = kOuter / Mma::kSize, kSteps = kDepth / Mma::kDepth;

  Operand operands[kBlocks][kSteps];

  template <Side>
  DEVICE const Operand& get(int block, int step) const {
    return operands[block][step];
  }

  // Rounds `value(r, c)`, the elements of a kOuter x kDepth fragment.
  template <class Value>
  DEVICE void round(Value value) {
    constexpr int kStepWords = Mma::kDepth / Mma::kRowLanes * sizeof(T) / 4;
    fill([&](int block, int step) {
      return Mma::from_accumulator([&](int row, int word) {
        return pack_operand_word<T>(step * kStepWords + word,
                                    [&](int c) { return value(block * Mma::kRows + row, c); });
      });
    });
  }

  // On CDNA, `round` leaves each lane its own elements. This is the word that holds (r, c) and (r, c + 1).
  DEVICE u32 pair(int r, int c) const { return operands[r][c / Mma::kLaneDepth][c % Mma::kLaneDepth / 2]; }
  DEVICE void set_pair(int r, int c, u32 word) { operands[r][c / Mma::kLaneDepth][c % Mma::kLaneDepth / 2] = word; }

  // What `round` made of element (r, c), where an operand is as deep as an accumulator block is wide.
  DEVICE float operator()(int r, int c) const {
    static_assert(sizeof(Operand) == Mma::kRows * Mma::kColumns * sizeof(T));
    return element_of<T>(operands[r / Mma::kRows][c / Mma::kColumns], Mma::index(r % Mma::kRows, c % Mma::kColumns));
  }

  // Loads all of such GlobalRows.
  template <int kColumns, class Row>
  DEVICE void load(Row row) {
    const GlobalRows<Mma, kColumns, Row> rows{row};
    fill([&](int block, int step) { return rows.template get<Side::kRows>(block, step); });
  }

  // Loads the transpose of a matrix whose element (depth, outer) is `bits(depth, outer)`.
  template <class Bits>
  DEVICE void gather(Bits bits) {
    fill([&](int block, int step) {
      return Mma::gather(
          [&](int depth, int outer) { return bits(step * Mma::kDepth + depth, block * Mma::kSize + outer); });
    });
  }

  // Reads column operands from a view of a shared tile.
  template <class View>
  DEVICE void read(const View& view) {
    fill([&](int block, int step) { return view.template get<Side::kColumns>(block, step); });
  }

  template <class Make>
  DEVICE void fill(Make make) {
    UNROLL
    for (int step = 0; step < kSteps; ++step) {
      UNROLL
      for (int block = 0; block < kBlocks; ++block) operands[block][step] = make(block, step);
    }
  }
};

// A product's iterations, each of which takes one step of depth for one block of columns.
template <class Mma, int kSteps, int kAcross>
struct Iterations {
  static constexpr int kCount = kSteps * kAcross, kTogether = kSteps % Mma::kStepsTogether ? 1 : Mma::kStepsTogether;

  static DEVICE constexpr int step(int iteration) {
    return iteration / (kTogether * kAcross) * kTogether + iteration % kTogether;
  }
  static DEVICE constexpr int across(int iteration) { return iteration / kTogether % kAcross; }

  // The i-th step's or iteration's operand, of those that were read.
  static DEVICE decltype(auto) operand(const typename Mma::Operand* read, int i) {
    if constexpr (kTogether == 1)
      return read[i];
    else
      return Mma::halves(read[i & ~1], read[i | 1], i % 2);
  }
};

struct Idle {
  DEVICE void operator()(int, int) const {}
};

// sums += rows x columns. Either may be Operands, or a view of a shared tile, which is read kReadsAhead products early.
// Sums that run over a whole sequence are kLong: an instruction that would drop their low bits is kept from them.
// `beside(lap, laps)` is other work, of which a share follows each lap over the columns.
template <class Mma, int kDepth, bool kLong = false, class Sums, class Rows, class Columns, class Beside = Idle>
  requires(Mma::kLinks == 1)
DEVICE void multiply(Sums& sums, const Rows& rows, const Columns& columns, Beside beside = {}) {
  constexpr int kSteps = kDepth / Mma::kDepth;
  using Order = Iterations<Mma, kSteps, Sums::kColumnBlocks>;
  typename Mma::Operand row[Sums::kRowBlocks][kSteps], column[Order::kCount];
  auto read = [&](int iteration) {
    if (iteration >= Order::kCount) return;
    const int step = Order::step(iteration), j = Order::across(iteration);
    if (j == 0) {
      UNROLL
      for (int i = 0; i < Sums::kRowBlocks; ++i) row[i][step] = rows.template get<Side::kRows>(i, step);
    }
    column[iteration] = columns.template get<Side::kColumns>(j, step);
  };
  UNROLL
  for (int iteration = 0; iteration < kReadsAhead; ++iteration) read(iteration);
  UNROLL
  for (int lap = 0; lap < kSteps; ++lap) {
    UNROLL
    for (int place = 0; place < Sums::kColumnBlocks; ++place) {
      const int iteration = lap * Sums::kColumnBlocks + place;
      const int step = Order::step(iteration), j = Order::across(iteration);
      read(iteration + kReadsAhead);
      schedule_fence();
      UNROLL
      for (int i = 0; i < Sums::kRowBlocks; ++i) {
        if constexpr (kLong && Mma::kShortSums) {
          typename Mma::Block part{};
          Mma::multiply(part, row[i][step], column[iteration]);
          UNROLL
          for (int e = 0; e < Mma::kRows * Mma::kColumns; ++e) sums.blocks[i][j][e] += part[e];
        } else {
          Mma::multiply(sums.blocks[i][j], Order::operand(row[i], step), Order::operand(column, iteration));
        }
      }
    }
    beside(lap, kSteps);
  }
}

// The same where each block's product is a chain of instructions. Two chains run side by side, each filling the
// other's waits, with the next two's reads in flight.
template <class Mma, int kDepth, bool kLong = false, class Sums, class Rows, class Columns>
  requires(Mma::kLinks > 1)
DEVICE void multiply(Sums& sums, const Rows& rows, const Columns& columns, Idle = {}) {
  constexpr int kDown = Sums::kRowBlocks, kAcross = Sums::kColumnBlocks, kSteps = kDepth / Mma::kDepth;
  constexpr int kChains = kDown * kAcross * kSteps, kAbreast = 2;
  static_assert(kChains % kAbreast == 0);
  typename Mma::Operand row[kSteps][kDown], column[kSteps][kAcross];
  auto for_each_chain = [](int first, auto each) {
    UNROLL
    for (int n = first; n < first + kAbreast; ++n) {
      if (n < kChains) each(n - first, n % kDown, n / kDown % kAcross, n / kDown / kAcross);
    }
  };
  auto read = [&](int, int i, int j, int step) {
    if (j == 0) row[step][i] = rows.template get<Side::kRows>(i, step);
    if (i == 0) column[step][j] = columns.template get<Side::kColumns>(j, step);
  };
  for_each_chain(0, read);
  UNROLL
  for (int first = 0; first < kChains; first += kAbreast) {
    typename Mma::Block parts[kAbreast] = {};
    UNROLL
    for (int link = 0; link < Mma::kLinks; ++link) {
      if (link == Mma::kLinks - 1) for_each_chain(first + kAbreast, read);
      for_each_chain(
          first, [&](int n, int i, int j, int step) { Mma::add_link(parts[n], row[step][i], column[step][j], link); });
    }
    for_each_chain(first, [&](int n, int i, int j, int) {
      UNROLL
      for (int e = 0; e < Mma::kRows * Mma::kColumns; ++e) sums.blocks[i][j][e] += parts[n][e];
    });
    Mma::keep_order();
  }
}

}  // namespace flash_ck
