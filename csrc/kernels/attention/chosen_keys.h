// Sparse attention: a query names its own keys, and its walk goes along that list.
#pragma once

#include "tile/wave.h"

namespace flash_ck {

struct ChosenKeys {
  static constexpr int kSkipped = -1;

  const int* list;
  int count;
  Range visible;  // by the band

  // Starts the load of the list's n-th entry, which may be anything.
  DEVICE int entry(int n) const { return u32(n) < u32(count) ? list[n] : kSkipped; }
  DEVICE int position(int n) const {
    const int key = entry(n);
    return visible.contains(key) ? key : kSkipped;
  }
};

// A tile's worth of the list, one entry in each lane.
template <int kKeys>
class ChosenEntries {
  static_assert(kKeys <= 64);
  static constexpr int kHeld = ceil_div(kKeys, kWaveSize);

 public:
  DEVICE void fetch(const ChosenKeys& chosen, int first) {
    UNROLL
    for (int i = 0; i < kHeld; ++i) held_[i] = chosen.entry(first + min(i * kWaveSize + lane_index(), kKeys - 1));
  }

  template <class Scores>
  DEVICE void hide_skipped(const ChosenKeys& chosen, Scores& logits) const {
    u64 skipped = 0;
    UNROLL
    for (int i = 0; i < kHeld; ++i) skipped |= ballot(!chosen.visible.contains(held_[i])) << i * kWaveSize;
    if (!rarely(skipped != 0)) return;
    skipped >>= Scores::lane_column();
    logits.update(
        [&](float logit, int, int c) { return skipped >> Scores::column_offset(c) & 1 ? -kInfinity : logit; });
  }

 private:
  int held_[kHeld];
};

// What is read in place of a key that is skipped: the keys that no query chose may hold anything.
template <class T>
DEVICE_VARIABLE Words<4> zero_row[576 * max<int>(sizeof(T), 2) / sizeof(Words<4>)];

template <class T>
DEVICE const T* row_or_zeros(const T* row, bool exists) {
  return exists ? row : reinterpret_cast<const T*>(zero_row<T>);
}

}  // namespace flash_ck
