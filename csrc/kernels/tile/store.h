// Fragments on their way to global memory.
#pragma once

#include "tile/fragment.h"

namespace flash_ck {

// Rounds to T and stores the columns below `columns`, a multiple of 8. `row(r)` points to the lane's r-th row, or is
// null to skip it. With kMayAdd, `adds` turns the stores into atomic additions.
template <class T, bool kMayAdd = false, class Frag, class Row>
DEVICE void store_rows(const Frag& fragment, int columns, Row row, bool adds = false) {
  constexpr int kRun = Frag::kRun, kRunWords = kRun * sizeof(T) / 4;
  // Runs of one word would write half a sector each, so four lanes first trade them for 16 bytes of their own.
  constexpr int kTraded = kRunWords == 1 && Frag::Lanes::kRowLanes == 4 ? Frag::kLaneColumns / 8 * 8 : 0;
  UNROLL
  for (int r = 0; r < Frag::kLaneRows; ++r) {
    T* const start = row(r);
    auto word = [&](int i) { return pack_word<T>(i, [&](int c) { return fragment(r, c); }); };
    auto store = [&]<class Run>(int column, const Run& run) {
      if constexpr (kMayAdd) {
        if (adds && start && column < columns) atomic_add(start + column, bit_cast<Vector<T, sizeof(Run) / 4>>(run));
      }
      if (!adds && start && column < columns) *reinterpret_cast<Run*>(start + column) = run;
    };
    UNROLL
    for (int c = 0; c < kTraded; c += 8) {
      Words<4> words{word(c / 2), word(c / 2 + 1), word(c / 2 + 2), word(c / 2 + 3)};
      trade_words<1, 1>(words);
      trade_words<2, 2>(words);
      store(Frag::column_offset(c) + 4 * Frag::lane_column(), words);
    }
    UNROLL
    for (int c = kTraded; c < Frag::kLaneColumns; c += kRun) {
      const int column = Frag::lane_column() + Frag::column_offset(c);
      if constexpr (kRun == 1) {
        store(column, from_float<T>(fragment(r, c)));
      } else {
        constexpr int kWords = min(kRunWords, 4), kElements = kWords * 4 / sizeof(T);
        UNROLL
        for (int first = 0; first < kRun; first += kElements) {
          Words<kWords> words;
          UNROLL
          for (int i = 0; i < kWords; ++i) words[i] = word((c + first) * sizeof(T) / 4 + i);
          store(column + first, words);
        }
      }
    }
  }
}

}  // namespace flash_ck
