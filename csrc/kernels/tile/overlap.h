// A product whose instructions have other work between them, for CDNA, where a wave issues in order and the compiler
// would not interleave the two. Either side may be Operands, or a view of a shared tile.
#pragma once

#include "tile/operands.h"

namespace flash_ck {

// The time in the shadow of one of a product's instructions.
template <int kGaps, int kReadsEnded>
struct Gap {
  int index;

  // Calls `work(i)` for this gap's share of the i below kPieces.
  template <int kPieces, int kAmong = kGaps, class Work>
  DEVICE void share(Work work) const {
    UNROLL
    for (int j = 0; j < ceil_div(kPieces, kAmong); ++j) {
      const int i = ceil_div(index * kPieces, kAmong) + j;
      if (index < kAmong && i < ceil_div((index + 1) * kPieces, kAmong)) work(i);
    }
  }
  // The same, for work that has to be over by `reads_ended`.
  template <int kPieces, class Work>
  DEVICE void share_early(Work work) const {
    share<kPieces, max(kReadsEnded, 1)>(work);
  }

  template <class Work>
  DEVICE void first(Work work) const {
    if (index == 0) work();
  }
  // Once the product has read all of its operands, and those reads have had time to end.
  template <class Work>
  DEVICE void reads_ended(Work work) const {
    if (index == kReadsEnded) work();
  }
};

template <class>
constexpr bool kInRegisters = false;
template <class Mma, int kOuter, int kDepth>
constexpr bool kInRegisters<Operands<Mma, kOuter, kDepth>> = true;

// sums += rows x columns. What is in shared memory is read kAhead iterations early, the first of it by `start`, which
// can therefore go in a gap of the product before. What is in registers need not exist until `finish`.
template <class Mma, int kDepth, class Sums, int kAhead = kReadsAhead>
class OverlappedProduct {
  static constexpr int kSteps = kDepth / Mma::kDepth, kDown = Sums::kRowBlocks;
  using Order = Iterations<Mma, kSteps, Sums::kColumnBlocks>;
  static constexpr int kIterations = Order::kCount, kIterationGaps = kDown * Mma::kInstructions;

 public:
  template <class Rows, class Columns>
  DEVICE void start(const Rows& rows, const Columns& columns) {
    UNROLL
    for (int iteration = 0; iteration < kAhead; ++iteration) take</*kRegisters=*/false>(rows, columns, iteration);
  }

  // With `beside(gap)` after each instruction.
  template <class Rows, class Columns, class Beside>
  DEVICE void finish(Sums& sums, const Rows& rows, const Columns& columns, Beside beside) {
    using OwnGap = Gap<kIterations * kIterationGaps, max(kIterations - kAhead, 0) * kIterationGaps>;
    UNROLL
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      take</*kRegisters=*/false>(rows, columns, iteration + kAhead);
      UNROLL
      for (int i = 0; i < Order::kTogether; ++i) take</*kRegisters=*/true>(rows, columns, iteration + i);
      UNROLL
      for (int i = 0; i < kIterationGaps; ++i) {
        const int down = i / Mma::kInstructions;
        schedule_fence();
        Mma::issue(sums.blocks[down][Order::across(iteration)], Order::operand(rows_[down], Order::step(iteration)),
                   Order::operand(columns_, iteration), i % Mma::kInstructions);
        schedule_fence();
        beside(OwnGap{iteration * kIterationGaps + i});
      }
      schedule_fence();
    }
  }

 private:
  template <bool kRegisters, class Rows, class Columns>
  DEVICE void take(const Rows& rows, const Columns& columns, int iteration) {
    if (iteration >= kIterations) return;
    const int step = Order::step(iteration), across = Order::across(iteration);
    if (kInRegisters<Rows> == kRegisters && across == 0) {
      UNROLL
      for (int down = 0; down < kDown; ++down) rows_[down][step] = rows.template get<Side::kRows>(down, step);
    }
    if (kInRegisters<Columns> == kRegisters) columns_[iteration] = columns.template get<Side::kColumns>(across, step);
  }

  typename Mma::Operand rows_[kDown][kSteps], columns_[kIterations];
};

}  // namespace flash_ck
