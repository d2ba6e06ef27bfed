// How a launch follows the one before it while both run. Each of the leader's workers takes its items in their order,
// and keeps a word that says which it is at. The follower starts only once all of them have, so they never wait for it.
#pragma once

#include "attention/schedule.h"
#include "tile/wave.h"

namespace flash_ck {

constexpr int kNoItemLeft = kUnlimited;

// One thread calls this, once it has met those that did the worker's items before this one.
DEVICE void report(const Progress& progress, int worker, int item) { store_release(progress.words + worker, item); }

// Whether a mask leaves the backward pass's main kernel so little to do that it would wait for tiles prepared beside
// it. Each lane looks at one list. The golden ratio spreads them so that they fall in with no period of the mask.
DEVICE bool is_sparse(const TileLists& lists) {
  if (lists.dense_count == 0) return false;
  const int row = u64(lane_index() * 0x9e3779b9u) * lists.rows >> 32;
  return sum_lanes<kWaveSize>(ListRow::at(lists, row)->count) < float(kWaveSize) * lists.dense_count;
}

// By a launch before the leader's.
DEVICE void reset(const Progress& progress, int thread, int threads) {
  for (int i = thread; i < progress.workers; i += threads) progress.words[i] = 0;
}

// Waits until the leader has done every item below `end`, and gives an item that it has got to. Several waves may share
// out the workers, and must then meet. A wave's own lanes meet at the vote: after a `wave_sync` here, ptxas no longer
// trusts any wave of the kernel to be converged, and gives up its uniform registers.
DEVICE int wait_for(const Progress& progress, u32 end, int wave = 0, int waves = 1) {
  if (end <= u32(progress.first_item)) return progress.first_item;
  int reached = kNoItemLeft;
  NO_UNROLL
  for (int first = wave * kWaveSize; first < progress.workers; first += waves * kWaveSize) {
    const int* word = progress.words + min(first + lane_index(), progress.workers - 1);
    int item;
    while (wave_any((item = load_acquire(word)) < int(min<u32>(end, kNoItemLeft)))) back_off();
    reached = min(reached, item);
  }
  return reduce_lanes<kWaveSize>(reached, [](int a, int b) { return min(a, b); });
}

}  // namespace flash_ck
