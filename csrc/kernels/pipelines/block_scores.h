// Copies a bias into blocks, and rounds its gradient's sums out of them. In its own layout, each of a wave's loads
// touches a cache line for every row and takes little from it; so where many heads or batch entries share a bias, that
// is paid once.
#pragma once

#include "attention/sequence.h"
#include "tile/blocked.h"

namespace flash_ck {

// A wave takes a block.
template <class Config>
struct BlockScores {
  using Params = BlockScoresParams;
  using Shared = None;
  using T = typename Config::Element;
  static constexpr int kThreads = kHelperThreads, kOccupancy = 1, kSize = Config::kBlockSize;
  using Block = Fragment<kSize, kSize, kSize>;

  static DEVICE void run(const Params& params, Shared&) {
    const u32 wave = block_index() * (kThreads / kWaveSize) + wave_index();
    const u32 strip = wave / params.column_blocks, plane = strip / params.row_blocks;
    const int batch = plane / params.heads, head = plane % params.heads;
    const int top = strip % params.row_blocks * kSize, left = wave % params.column_blocks * kSize;
    if (batch >= params.batch) return;
    // The nearest element stands in for the padding, so that no load is under a branch and waits for the one before.
    auto for_each_element = [&](auto visit) {
      Block::for_each([&](int r, int c) {
        const int row = top + Block::lane_row() + Block::row_offset(r),
                  column = left + Block::lane_column() + Block::column_offset(c);
        T* const first = locate<T>(params.matrix, batch, head, min(row, params.rows - 1));
        visit(r, c, first[min(column, params.columns - 1) * params.matrix.column],
              (row < params.rows) & (column < params.columns));
      });
    };
    float* const sums = locate<float>(params.sums, batch, head, top) + left * kSize;

    Block block;
    block.clear();
    if (!params.blocks.data) {
      for (int copy = 0; copy < params.copies; ++copy) {
        Block part;
        BlockedSums<kSize, kSize>{sums + copy * params.sums.split}.load(part, 0, 0);
        block.update([&](float x, int r, int c) { return x + part(r, c); });
      }
      return for_each_element([&](int r, int c, T& element, bool exists) {
        if (exists) element = from_float<T>(block(r, c));
      });
    }
    for (int copy = 0; copy < params.copies; ++copy)
      BlockedFragment<float, Block>::store(block, sums + copy * params.sums.split, kSize);
    for_each_element([&](int r, int c, T element, bool exists) { block.set(r, c, exists ? to_float(element) : 0); });
    BlockedFragment<T, Block>::store(block, locate<T>(params.blocks, batch, head, top) + left * kSize, kSize);
  }
};

}  // namespace flash_ck
