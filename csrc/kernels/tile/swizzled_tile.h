// Matrices in shared memory as TMA writes them and wgmma reads them; and that product.
#pragma once

#include "arch/nvidia/hopper_instructions.h"
#include "tile/addends.h"
#include "tile/operands.h"

namespace flash_ck {

constexpr int kGroupWaves = 4, kGroupThreads = kGroupWaves * kWaveSize;
constexpr int kGroupRows = 64;  // of one wgmma

// Panels of 128-byte rows, in which row r has its 16-byte cells permuted by xor with r % 8.
template <class T, int kRows, int kColumns>
struct alignas(1024) SwizzledTile {
  static constexpr int kPanelColumns = 128 / sizeof(T), kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kStepColumns = 32 / sizeof(T);
  static_assert(kRows % 8 == 0);

  T panels[kPanels][kRows][kPanelColumns];

  DEVICE T* at(u32 row, u32 column) {
    constexpr int kCellColumns = 16 / sizeof(T);
    return &panels[column / kPanelColumns][row][column % kPanelColumns ^ row % 8 * kCellColumns];
  }

  DEVICE void write_cell(u32 row, u32 column, const Words<4>& cell) { store_shared(at(row, column), cell); }

  // One thread calls these. The map's axes are (column, head, token, entry), and its box is one panel wide.
  template <int kFirstPanel = 0, int kEndPanel = kPanels, bool kOnce = false>
  DEVICE void load(const TensorMap& map, Barrier& barrier, int head, int token, int entry, int first_row = 0) {
    UNROLL
    for (int p = kFirstPanel; p < kEndPanel; ++p)
      (kOnce ? tensor_stream : tensor_load)(panels[p][first_row], map, barrier, (p - kFirstPanel) * kPanelColumns, head,
                                            token, entry);
  }
  DEVICE void store(const TensorMap& map, int head, int token, int entry, int first_row) const {
    UNROLL
    for (int p = 0; p < kPanels; ++p) tensor_store(panels[p][first_row], map, p * kPanelColumns, head, token, entry);
  }

  // TMA brings whatever lies beside the live rows, and zero times NaN is NaN.
  DEVICE void clear_rows_outside(Range live, int thread, int threads) {
    NO_UNROLL
    for (u32 cell = thread; cell < kRows * 8; cell += threads) {
      if (live.contains(cell / 8)) continue;
      UNROLL
      for (int p = 0; p < kPanels; ++p) store_shared(reinterpret_cast<Words<4>*>(panels[p]) + cell, Words<4>{});
    }
  }

  // A wave's 16 rows, to and from row operands.
  template <class Held>
  DEVICE void write(const Held& held, int first_row) {
    UNROLL
    for (int step = 0; step < Held::kSteps; ++step) store_matrices(lane_cell(first_row, step), held.operands[0][step]);
  }
  template <class Held>
  DEVICE void read(Held& held, int first_row) {
    held.fill([&](int, int step) { return load_matrices<false>(lane_cell(first_row, step)); });
  }

  // An operand whose outer axis starts at `first`, and runs along the rows, or (kTransposed) along the columns.
  template <bool kIsTransposed>
  struct Descriptor {
    static constexpr bool kTransposed = kIsTransposed;
    static constexpr u32 kPanelBytes = kRows * 128;
    u32 start;  // in units of 16 bytes

    DEVICE u64 get(int step, int outer = 0) const {
      constexpr u32 kHigh = 1024 / 16 | 1 << 30;  // 8 rows to the next 8; the 128-byte swizzle
      const u32 offset = kTransposed ? step * 16 * 128 + outer / kPanelColumns * kPanelBytes
                                     : step / 4 * kPanelBytes + step % 4 * 32 + outer * 128;
      return u64(kHigh) << 32 | (start + (offset / 16 | kPanelBytes / 16 << 16));
    }
  };
  DEVICE Descriptor<false> rows(int first = 0) const { return {shared_address(panels[0][first]) / 16}; }
  DEVICE Descriptor<true> columns(u32 first = 0) const {
    return {shared_address(&panels[first / kPanelColumns][0][first % kPanelColumns]) / 16};
  }
  // One panel's columns, followed by those from `then` on, which lie further right.
  DEVICE Descriptor<true> columns(u32 first, u32 then) const {
    return {columns(first).start + (columns(then).start - columns(first + kPanelColumns).start << 16)};
  }

 private:
  DEVICE T* lane_cell(int first_row, int step) {
    return at(lane_index() % 16, step * kStepColumns + lane_index() / 16 * (kStepColumns / 2)) +
           first_row * kPanelColumns;
  }
};

// An asynchronous product owns its registers until it has been waited for. Pin them on both sides of that time.
template <int kRows, int kColumns>
DEVICE void pin(Fragment<16, kRows, kColumns>& fragment) {
  UNROLL
  for (auto& block : fragment.blocks[0]) {
    UNROLL
    for (int i = 0; i < 8; ++i) pin(block[i]);
  }
}
DEVICE void pin(Words<4>& operand) {
  UNROLL
  for (int i = 0; i < 4; ++i) pin(operand[i]);
}
template <class Mma, int kDepth>
DEVICE void pin(Operands<Mma, 16, kDepth>& held) {
  UNROLL
  for (auto& operand : held.operands[0]) pin(operand);
}

// The step that adds one of each column's Addends to a product: its rows are ones over that addend's terms, and zeros
// elsewhere. The Addends are not swizzled, and the second half of the depth reads the same bytes as the first.
template <bool kEnabled>
struct AddendStep {
  Words<4> rows;
  u64 columns;

  DEVICE AddendStep(const Addends* addends, int which, bool adds = true) {
    const u32 ones = adds && Layout<16>::lane_column() / 4 == which ? 0x3f803f80 : 0;
    rows = {ones, ones, 0, 0};
    columns = u64(8 * sizeof(Addends) / 16) << 32 | shared_address(addends) / 16;
    if constexpr (kEnabled) pin(rows);
  }

  template <class Sums>
  DEVICE void issue(Sums& sums) const {
    if constexpr (kEnabled)
      Wgmma<Sums::kColumns>::template issue<bf16, true, false, false>(sums.blocks[0], rows, columns);
  }
};

enum class Sum { kSet, kAdd };

// Starts sums (+)= rows x columns across a warpgroup, as one group for `wait_for_products`. The rows are Operands or a
// descriptor. Any `further` steps are AddendSteps. No instruction makes more than kWidest columns.
template <Sum kSum, class T, int kDepth, int kWidest = 256, class Sums, class Rows, class Columns, class... Steps>
DEVICE void start_product(Sums& sums, Rows&& rows, const Columns& columns, const Steps&... further) {
  constexpr bool kInRegisters = requires { rows.operands; };
  if constexpr (kInRegisters) pin(rows);
  if constexpr (kSum == Sum::kAdd) pin(sums);
  wgmma_fence();
  auto issue_from = [&]<bool kAdd, int kFirst>(int step) {
    using Instruction = Wgmma<min(Sums::kColumns - kFirst, kWidest)>;
    auto* const part = sums.blocks[0] + kFirst / 16;
    if constexpr (kInRegisters)
      Instruction::template issue<T, kAdd, false, Columns::kTransposed>(part, rows.operands[0][step],
                                                                        columns.get(step, kFirst));
    else
      Instruction::template issue<T, kAdd, Plain<Rows>::kTransposed, Columns::kTransposed>(part, rows.get(step),
                                                                                           columns.get(step, kFirst));
  };
  auto issue = [&]<bool kAdd>(int step) {
    issue_from.template operator()<kAdd, 0>(step);
    if constexpr (Sums::kColumns > kWidest) issue_from.template operator()<kAdd, kWidest>(step);
  };
  issue.template operator()<kSum == Sum::kAdd>(0);
  UNROLL
  for (int step = 1; step < ceil_div(kDepth * sizeof(T), 32); ++step) issue.template operator()<true>(step);
  (further.issue(sums), ...);
  wgmma_commit();
}

// Waits for all but the last kPending products, and takes back the registers of those that have ended.
template <int kPending, class... Registers>
DEVICE void wait_for_products(Registers&... registers) {
  wgmma_wait<kPending>();
  (pin(registers), ...);
}

}  // namespace flash_ck
