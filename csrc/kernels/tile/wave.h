// Exchanges between the lanes of a wave.
#pragma once

#include "arch/arch.h"

namespace flash_ck {

DEVICE int wave_index() { return wave_uniform(u32(thread_index()) / kWaveSize); }
DEVICE Range wave_uniform(Range range) { return {wave_uniform(range.begin), wave_uniform(range.end)}; }
DEVICE int wave_count(bool condition) { return count_bits(ballot(condition)); }

// The value that the lane holds whose index differs by this mask.
template <int kMask, class T>
DEVICE T from_partner(T x) {
  struct Parts {
    u32 words[sizeof(T) / 4];
  } parts = bit_cast<Parts>(x);
  UNROLL
  for (u32& word : parts.words) word = shuffle_xor<kMask>(word);
  return bit_cast<T>(parts);
}

// Combines the values of `kLanes` lanes that are `kStride` apart, and gives each of them the result.
template <int kLanes, int kStride = 1, class T, class Combine>
DEVICE T reduce_lanes(T x, Combine combine) {
  if constexpr (kLanes == 1)
    return x;
  else
    return reduce_lanes<kLanes / 2, kStride * 2>(combine(x, from_partner<kStride>(x)), combine);
}
template <int kLanes, int kStride = 1>
DEVICE float sum_lanes(float x) {
  return reduce_lanes<kLanes, kStride>(x, [](float a, float b) { return a + b; });
}
template <int kLanes, int kStride = 1>
DEVICE float max_lanes(float x) {
  return reduce_lanes<kLanes, kStride>(x, [](float a, float b) { return max_number(a, b); });
}

// Trades one bit of a word's index for one bit of the lane's: a step of a transposition across lanes.
template <int kWordBit, int kLaneBit>
DEVICE void trade_words(Words<4>& words) {
  const bool upper = lane_index() & kLaneBit;
  UNROLL
  for (int low = 0; low < 4; ++low) {
    if (low & kWordBit) continue;
    const u32 a = words[low], b = words[low + kWordBit];
    const u32 received = shuffle_xor<kLaneBit>(upper ? a : b);
    words[low] = upper ? received : a;
    words[low + kWordBit] = upper ? b : received;
  }
}

}  // namespace flash_ck
